"""The files that make up a model in a folder, and a fingerprint that changes when they do."""

from hashlib import sha256
from pathlib import Path

_BLOCK, _BLOCKS = 2**16, 256


def model_files(folder: Path) -> list[Path]:
    patterns = ("config.json", "*.safetensors", "*.index.json", "pytorch_model*.bin", "*.py")
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def fingerprint(folder: Path) -> str:
    """Reads at most 16 MiB of each file, evenly spread. Training changes weights throughout."""
    digest = sha256()
    for path in model_files(folder):
        size = path.stat().st_size
        digest.update(f"{path.name}\0{size}\0".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(_BLOCK, size // _BLOCKS)):
                file.seek(offset)
                digest.update(file.read(_BLOCK))
    return digest.hexdigest()[:40]
