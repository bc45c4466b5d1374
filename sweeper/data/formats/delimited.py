"""CSV and TSV. The separator is the one under which some early row names the columns."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO

from sweeper.core.errors import InputError
from sweeper.data.formats.row import (
    HEADER_WITHIN,
    MOST_CHARACTERS,
    IsHeader,
    Row,
    find_header,
    under_header,
)
from sweeper.data.formats.text_file import lines


def rows(file: IO[str], name: str, usual: str, is_header: IsHeader) -> Iterator[Row]:
    csv.field_size_limit(MOST_CHARACTERS)
    rest = lines(file, name)
    head = list(islice(rest, HEADER_WITHIN))
    # Line by line, so that a stray quote in a title cannot swallow the header.
    headers = {
        separator: find_header([_cells(line, separator) for line in head], is_header)
        for separator in dict.fromkeys([usual, *",;\t|"])
    }
    separator = max(headers, key=lambda separator: headers[separator][:2])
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
        cells = [
            cell for row in csv.reader(head[1:], delimiter=separator) for cell in row[1:] if cell
        ]
        return 2 * sum(cell.startswith(" ") for cell in cells) >= len(cells)
    return False


def _table(
    text: Iterable[str], name: str, skipped: int, separator: str, spaced: bool
) -> Iterator[tuple[str, list[str]]]:
    taken: list[str] = []  # the lines of the row that is being read

    def noted() -> Iterator[str]:
        for line in text:
            taken.append(line)
            yield line

    reader = csv.reader(noted(), delimiter=separator, skipinitialspace=spaced, strict=True)
    number, width = skipped + 1, 0
    while True:
        try:
            if (cells := next(reader, None)) is None:
                return
            if len(taken) > 1 and _whole_rows(taken, separator, width):
                raise InputError(
                    f"{name}:{number}: a quote joins {len(taken)} lines that each look like a row. "
                    "Remove it, or save the file as CSV or JSONL."
                )
            found = [cells]
        except csv.Error as error:
            # Many programs write TSV with no quoting at all, so there a stray quote is text.
            if not (found := _whole_rows(taken, separator, width)):
                raise InputError(
                    f"{name}:{number}: not valid CSV: {error}. Check its quotes."
                ) from None
        yield from ((f"{name}:{number + n}", cells) for n, cells in enumerate(found))
        number, width = number + len(taken), width or len(found[0])
        taken.clear()


def _whole_rows(lines: list[str], separator: str, width: int) -> list[list[str]]:
    """Lines of TSV as rows, if each is a whole one. An indented line is not."""
    found = [line.removesuffix("\n").split("\t") for line in lines]
    whole = all(len(cells) == width > 1 and cells[0] for cells in found)
    return found if separator == "\t" and whole else []
