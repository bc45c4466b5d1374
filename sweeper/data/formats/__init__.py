"""A source's rows, one at a time, with every cell exactly as it was written."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from sweeper.core.errors import InputError
from sweeper.data.formats import arrow, delimited, json_values, workbook
from sweeper.data.formats.nested import unnested
from sweeper.data.formats.row import IsHeader, Row
from sweeper.data.formats.text_file import lines, open_text
from sweeper.spec.data import DataSpec
from sweeper.spec.sources import SUFFIXES, Source, parse_slice, sliced, suffix


def read_rows(source: Source, spec: DataSpec, is_header: IsHeader) -> Iterator[Row]:
    if isinstance(source, str) or source.is_dir():
        return arrow.data_set_rows(source, spec)
    if not any(parse_slice(spec.split)[1:]):
        return _file_rows(source, spec, is_header)
    taken = sliced(spec.split, sum(1 for _ in _file_rows(source, spec, is_header)))
    return islice(_file_rows(source, spec, is_header), taken.start, taken.stop)


def _file_rows(source: Path, spec: DataSpec, is_header: IsHeader) -> Iterator[Row]:
    if (kind := suffix(source)) not in SUFFIXES:
        raise InputError(f"{source}: the name must end in one of {', '.join(SUFFIXES)}")
    if kind == ".parquet":
        return arrow.parquet_rows(source)
    if kind == ".xlsx":
        return workbook.rows(source, spec.sheet, is_header)
    return _text_rows(source, kind, spec.encoding, is_header)


def _text_rows(path: Path, kind: str, encoding: str, is_header: IsHeader) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        if kind in (".csv", ".tsv"):
            yield from delimited.rows(file, path.name, "," if kind == ".csv" else "\t", is_header)
        elif kind == ".txt":
            for number, line in enumerate(lines(file, path.name), start=1):
                if line.strip():
                    yield Row(f"{path.name}:{number}", {"text": line.removesuffix("\n")})
        else:
            for row in json_values.rows(file, path.name):
                yield from unnested(row)
