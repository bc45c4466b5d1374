"""CSV and TSV. The separator is the one under which some early row names the columns."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO

from sweeper.data.formats.row import (
    HEADER_WITHIN,
    MOST_CHARACTERS,
    IsHeader,
    Row,
    find_header,
    under_header,
)
from sweeper.data.formats.text_file import lines
from sweeper.errors import InputError


def rows(file: IO[str], name: str, usual: str, is_header: IsHeader) -> Iterator[Row]:
    csv.field_size_limit(MOST_CHARACTERS)
    rest = lines(file, name)
    head = list(islice(rest, HEADER_WITHIN))
    # Line by line, so that a stray quote in a title cannot swallow the header.
    headers = {
        separator: find_header([_cells(line, separator) for line in head], is_header)
        for separator in dict.fromkeys([usual, *",;\t|"])
    }
    separator = max(headers, key=lambda it: headers[it][:2])
    start = headers[separator][2]
    spaced = _is_spaced(head[start:], separator)
    return under_header(_table(chain(head[start:], rest), name, start, separator, spaced))


def _cells(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return []


def _is_spaced(head: list[str], separator: str) -> bool:
    """Was it typed with a space after the separators? Otherwise a space belongs to its cell."""
    if not head or f"{separator} " not in head[0]:
        return False
    with suppress(csv.Error):
        cells = [it for row in csv.reader(head[1:], delimiter=separator) for it in row[1:] if it]
        return 2 * sum(it.startswith(" ") for it in cells) >= len(cells)
    return False


def _table(
    text: Iterable[str], name: str, skipped: int, separator: str, spaced: bool
) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(text, delimiter=separator, skipinitialspace=spaced, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            yield f"{name}:{line}", cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}:{line}: not valid CSV: {error}. Check its quotes.") from None
