"""Parquet files, and data sets from the hub or saved by `datasets`."""

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from sweeper.core.errors import InputError, suggest
from sweeper.core.files import Json
from sweeper.data.formats.json_values import DECODER
from sweeper.data.formats.row import Row
from sweeper.spec.data import DataSpec
from sweeper.spec.sources import Source, parse_slice, sliced

_BATCH = 256


def parquet_rows(path: Path) -> Iterator[Row]:
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield from _numbered(file.iter_batches(_BATCH, use_threads=False), path.name)
    except (ArrowException, OSError) as error:
        raise InputError(f"{path.name}: not a readable Parquet file: {error}") from None


def data_set_rows(source: Source, spec: DataSpec) -> Iterator[Row]:
    name = source if isinstance(source, str) else source.name
    return _numbered(open_data_set(source, spec).with_format("arrow").iter(_BATCH), name)


def open_data_set(source: Source, spec: DataSpec) -> Any:
    import datasets

    try:
        if isinstance(source, str):
            return datasets.load_dataset(source, spec.subset, split=spec.split)
        saved = datasets.load_from_disk(source)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        cause = " ".join(str(error).split())[:400]
        if isinstance(source, Path):
            raise InputError(f"{source}: datasets cannot open it: {cause}") from None
        raise InputError(
            f"{source} is not a file, and the hub does not serve it: {cause}\nCheck data.subset "
            "and data.split. If it is private or gated, run `hf auth login` or set HF_TOKEN."
        ) from None
    name = parse_slice(spec.split)[0]
    if isinstance(saved, datasets.DatasetDict):
        if name not in saved:
            raise InputError(f"{source} has no split {name}. {suggest(name, saved)}")
        saved = saved[name]
    elif name != "train":
        raise InputError(f"{source} is one data set, with no split {name} in it.")
    return saved if name == spec.split else saved.select(sliced(spec.split, len(saved)))


def _numbered(batches: Iterable[Any], name: str) -> Iterator[Row]:
    cells = (written for batch in batches for written in _as_written(batch))
    return (
        Row(f"{name}: row {number}", _sparse(written)) for number, written in enumerate(cells, 1)
    )


def _as_written(batch: Any) -> list[Json]:
    """Class labels by name, and floats in their shortest form: pandas stores 7 as 7.0 at times."""
    from pyarrow import types

    rows, labels = (
        batch.to_pylist(),
        _class_labels((batch.schema.metadata or {}).get(b"huggingface")),
    )
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if types.is_floating(column.type):
            for row, text in zip(rows, column.cast("string").to_pylist(), strict=True):
                row[name] = None if text == "nan" else text
        elif name in labels and types.is_integer(column.type):
            for row in rows:
                row[name] = labels[name].get(row[name])  # -1 means that there is none.
        elif "arrow.json" in str(column.type):
            for row in rows:
                row[name] = _with_json_decoded(row[name], column.type)
    return rows


def _with_json_decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores values of mixed types, and objects with uneven keys, as JSON text."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return _Json(DECODER.decode(value))
    if isinstance(value, dict):
        return {part.name: _with_json_decoded(value[part.name], part.type) for part in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_decoded(item, kind.value_type) for item in value]
    return value


class _Json(NamedTuple):
    """A decoded value, whose nulls were written by the user and not added by Arrow."""

    value: Any


@lru_cache(maxsize=4)
def _class_labels(metadata: bytes | None) -> dict[str, dict[int, str]]:
    features = json.loads(metadata or "{}").get("info", {}).get("features", {})
    return {
        name: dict(enumerate(feature["names"]))
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _sparse(value: Any, nested: bool = False) -> Any:
    """Without the nulls that Arrow gives an object for the keys that only others have."""
    if isinstance(value, _Json):
        return value.value
    if isinstance(value, dict):
        return {k: _sparse(v, True) for k, v in value.items() if v is not None or not nested}
    return [_sparse(item, True) for item in value] if isinstance(value, list) else value
