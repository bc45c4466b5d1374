"""The folders of a training's checkpoints. Only what sweeper wrote into one is ever deleted."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from itertools import count
from pathlib import Path
from zipfile import BadZipFile, ZipFile

# It holds its folder's name, so a copy under another name is known to be the user's.
_MARKER = ".written-by-sweeper"
# sweeper's own, and then what accelerate writes under FSDP and DeepSpeed.
_CONTENTS = (
    *("state.pt", "pytorch_model", "pytorch_model_fsdp.bin", "pytorch_model_fsdp_0"),
    *("optimizer.bin", "optimizer_0", "random_states_*.pkl", "scaler.pt"),
    *("latest", "zero_to_fp32.py"),
)


class Damaged(Exception):
    """A checkpoint does not hold what was written."""


def verify(path: Path) -> None:
    """torch saves an archive with a checksum of each tensor, but does not check them itself."""
    if not any(path.glob("[!.]*")):
        raise Damaged(f"{path} is missing.")
    for file in (file for pattern in ("*.pt", "*.bin") for file in path.rglob(pattern)):
        try:
            with ZipFile(file) as archive:
                is_whole = archive.testzip() is None
        except (BadZipFile, OSError, EOFError, ValueError, NotImplementedError):
            is_whole = False
        if not is_whole:
            raise Damaged(f"{file} is damaged: it does not match its checksums.")


def create(path: Path) -> None:
    """A folder of the user's that has this name is renamed."""
    if path.exists() and not _is_ours(path) and any(path.iterdir()):
        names = (path.with_name(f"{path.name}-kept-{number}") for number in count(1))
        path.rename(next(name for name in names if not name.exists()))
    path.mkdir(parents=True, exist_ok=True)
    claim(path)


def claim(path: Path) -> None:
    (path / _MARKER).write_text(path.name)


def delete_all_but(kept: Collection[Path], folder: Path) -> None:
    for path in folder.glob("checkpoint-*"):
        if path in kept or not _is_ours(path):
            continue
        for entry in [entry for pattern in _CONTENTS for entry in path.glob(pattern)]:
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        (path / _MARKER).unlink()
        with suppress(OSError):  # It holds something of the user's.
            path.rmdir()


def _is_ours(path: Path) -> bool:
    marker = path / _MARKER
    return marker.is_file() and marker.read_text() == path.name
