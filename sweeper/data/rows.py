"""A data file's rows, with every cell exactly as it was written."""

import csv
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from sweeper.errors import InputError

# Numbers stay text, so that 1.50 is not trained as 1.5.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


@dataclass(frozen=True)
class Row:
    where: str  # file and line, for messages
    cells: dict[str, Any]


def read_rows(path: Path, encoding: str) -> Iterator[Row]:
    readers = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _csv}
    if path.suffix.lower() not in readers:
        raise InputError(f"{path}: the file's name must end in one of {', '.join(readers)}")
    try:
        with path.open(
            encoding="utf-8-sig" if encoding == "utf-8" else encoding, newline=""
        ) as file:
            yield from readers[path.suffix.lower()](file, path.name)
    except UnicodeError:
        raise InputError(
            f"{path.name}: this is not {encoding} text. Save it as UTF-8, or set data.encoding "
            "to what it is, such as cp1252 or utf-16."
        ) from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _json(file: TextIO, name: str) -> Iterator[Row]:
    """One object a line, or one list of objects."""
    for number, line in enumerate(file, start=1):
        if line.lstrip().startswith("["):
            items = _decode(line + file.read(), name, number)
            yield from (_row(item, f"{name}: item {n}") for n, item in enumerate(items, start=1))
        elif line.strip():
            yield _row(_decode(line.rstrip(), name, number), f"{name}:{number}")


def _decode(text: str, name: str, first_line: int) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(
            f"{name}:{line}: not valid JSON: {error.msg} (column {error.colno})"
        ) from None


def _row(item: object, where: str) -> Row:
    if not isinstance(item, dict):
        raise InputError(f'{where}: a row must be an object, such as {{"text": "..."}}')
    return Row(where, item)


def _csv(file: TextIO, name: str) -> Iterator[Row]:
    csv.field_size_limit(min(sys.maxsize, 2**31 - 1))
    reader, header, line = csv.reader(file, strict=True), None, 1
    try:
        for cells in reader:
            where, line = f"{name}:{line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if header is None:
                header = cells
                if twice := {it for it in header if it and header.count(it) > 1}:
                    raise InputError(f'{where}: two columns are named "{twice.pop()}". Rename one.')
            elif any(cells[len(header) :]):
                raise InputError(
                    f"{where}: {len(cells)} cells under {len(header)} headings. "
                    "Put quotes around any cell that contains a comma."
                )
            else:
                yield Row(where, dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        raise InputError(f"{name}:{line}: not valid CSV: {error}. Check its quotes.") from None
