"""Write a file so that a reader, or a kill, sees the old one or the new one and never a part."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which takes the place of `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.partial")
    # A database's journal left by a killed attempt would be replayed into the new file.
    for leftover in (partial, partial.with_name(f"{partial.name}-journal")):
        leftover.unlink(missing_ok=True)
    yield partial
    partial.replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def sqlite_url(path: Path) -> str:
    return "sqlite:///" + path.resolve().as_posix().replace("%", "%25").replace("?", "%3F")
