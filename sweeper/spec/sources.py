"""What `data.train` names: files, patterns, saved data sets and hub data sets."""

import glob
import os
import re
from pathlib import Path

Source = Path | str  # a string is a hub id
_TEXT = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
SUFFIXES = (*_TEXT, ".parquet", ".xlsx")


def suffix(path: Path) -> str:
    """Of the format, which for a text file may come before .gz."""
    last, inner = path.suffix.lower(), Path(path.stem).suffix.lower()
    return inner if last == ".gz" and inner in _TEXT else last


def parse_slice(split: str) -> tuple[str, str, str]:
    """A split's name and the two bounds of its slice, as in `train[:25%]`. A bound may be blank."""
    bound = r"\s*((?:-?\d+%?)?)\s*"
    found = re.fullmatch(rf"(\w+)\[{bound}:{bound}\]", split.strip())
    return (found[1], found[2], found[3]) if found else (split, "", "")


def sliced(split: str, count: int) -> range:
    """Which of that many rows the slice takes. A percentage goes to the nearest row."""

    def place(bound: str) -> int | None:
        if bound.endswith("%"):
            return round(int(bound[:-1]) * count / 100)
        return int(bound) if bound else None

    _, start, stop = parse_slice(split)
    return range(count)[place(start) : place(stop)]


def parse_sources(written: object, folder: Path) -> tuple[Source, ...]:
    """Raises a ValueError that completes "data.<key> ..."."""
    names = written if isinstance(written, list | tuple) and written else [written]
    return tuple(dict.fromkeys(source for name in names for source in _find(name, folder)))


def refuse_backslashes(name: str, path: Path) -> None:
    """Inside double quotes, YAML has turned some of them into control characters."""
    if path.exists():
        return
    if any(character < " " for character in name):
        raise ValueError(
            f"is {name!r}, as a backslash in double quotes is an escape. Use / instead"
        )
    if "\\" in name and os.sep == "/":
        raise ValueError(f"is {name}, and a backslash parts folders only on Windows. Use / instead")


def _find(name: object, folder: Path) -> list[Source]:
    if not isinstance(name, str | Path) or not str(name).strip():
        raise ValueError(f"must be a file's name, not {name!r}")
    # A link's own name tells the format, where its target's may not.
    path = folder / Path(name).expanduser()
    path = path.parent.resolve() / path.name
    refuse_backslashes(str(name), path)
    if path.is_file() or any(
        (path / marker).exists() for marker in ("state.json", "dataset_dict.json")
    ):
        return [path]
    if path.is_dir():
        raise ValueError(
            f"names the folder {path}, which datasets did not save. For the files in it, "
            f"write a pattern such as {Path(name, '*.jsonl')}"
        )
    if "*" in str(name):  # Only * is special, so that brackets in a name stay text.
        pattern = glob.escape(str(path)).replace("[*]", "*")
        found = sorted(filter(Path.is_file, map(Path, glob.glob(pattern))))  # noqa: PTH207
        if not found:
            raise ValueError(f"is the pattern {path}, which matches no file")
        return list(found)
    looks_local = path.parent.exists() or suffix(path) in (*SUFFIXES, ".gz")
    if isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not looks_local:
        return [name]
    raise ValueError(f"names {path}, which is missing")
