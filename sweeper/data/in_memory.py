"""A DataFrame or a `datasets.Dataset` as data. It is saved as a file, which `train` needs too."""

from collections.abc import Mapping
from hashlib import file_digest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sweeper.core.errors import InputError, first_line
from sweeper.core.files import Json
from sweeper.spec.data import FILE_KEYS


def with_tables_saved(space: Mapping[str, Any], folder: Path) -> Json:
    """Each file is named after its content, so it never takes the place of another study's rows."""
    if not isinstance(data := space.get("data"), Mapping):
        return dict(space)
    saved = {key: _saved(data[key], key, folder) for key in FILE_KEYS if key in data}
    return {**space, "data": {**data, **saved}}


def _saved(written: Any, key: str, folder: Path) -> Any:
    """A table may also stand in a list, or as an entry's path."""
    if hasattr(written, "to_parquet"):
        return _save(written, key, folder)
    if isinstance(written, list | tuple):
        return [_saved(entry, key, folder) for entry in written]
    if isinstance(written, Mapping) and "path" in written:
        return {**written, "path": _saved(written["path"], key, folder)}
    return written


def _save(table: Any, key: str, folder: Path) -> Path:
    from pyarrow import ArrowException

    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=folder) as scratch:
        path = Path(scratch, "rows.parquet")
        try:
            table.to_parquet(path, **({"index": False} if hasattr(table, "iloc") else {}))
        except (ArrowException, ValueError, TypeError) as error:
            raise InputError(
                f"data.{key} cannot be saved as a table: {first_line(error)}. "
                "Give each column one type."
            ) from None
        with path.open("rb") as file:
            name = f"{key}-{file_digest(file, 'sha256').hexdigest()[:12]}.parquet"
        return path.replace(folder / name).resolve()
