"""xlsx. A cell that is not text is read as the sheet shows it, where that is certain."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from datetime import date, datetime
from decimal import ROUND_HALF_UP, Decimal
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse
from zipfile import BadZipFile, ZipFile

from sweeper.core.errors import InputError, suggest
from sweeper.data.formats.row import (
    HEADER_WITHIN,
    IsHeader,
    Row,
    Unreadable,
    find_header,
    under_header,
)

_NUMBER_FORMAT = re.compile(r"(?P<groups>#,##)?(?P<whole>0+)(?:\.(?P<places>0+))?(?P<percent>%?)")
_ESCAPE = re.compile(r"_x(00[01][0-9A-F])_")  # how the format stores a control character


def rows(path: Path, wanted: str | None, is_header: IsHeader) -> Iterator[Row]:
    from openpyxl import load_workbook

    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it skips
            book = load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            sheets = {sheet.title: sheet for sheet in book.worksheets}
            headers = {
                title: find_header(list(islice(_table(sheet), HEADER_WITHIN)), is_header)
                for title, sheet in sheets.items()
            }
            title = _choose(headers, wanted, path.name)
            start = headers[title][2]
            merged, has_pictures = _layout(path, sheets[title])
            if has_pictures:
                raise InputError(
                    f"{path.name} has pictures beside its rows, and sweeper trains only on text. "
                    "If the answers do not depend on them, save the sheet as CSV."
                )
            table = _unmerged(_table(sheets[title]), merged, start)
            yield from under_header(_padded(table, start, path.name))
    except (BadZipFile, KeyError, SyntaxError, OSError) as error:
        raise InputError(f"{path.name}: not a readable xlsx file: {error}") from None


def _choose(headers: dict[str, tuple[int, int, int]], wanted: str | None, name: str) -> str:
    if wanted and wanted not in headers:
        raise InputError(f"{name} has no sheet {wanted}. {suggest(wanted, headers)}")
    usable = [title for title, (found, *_) in headers.items() if found]
    if not wanted and len(usable) > 1:
        raise InputError(f"{name} has data in the sheets {', '.join(usable)}. Set data.sheet.")
    return wanted or max(headers, key=lambda title: headers[title][:2])


def _table(sheet: Any) -> Iterator[list[str | Unreadable]]:
    sheet.reset_dimensions()  # Some programs record too few rows.
    return ([_shown(cell) for cell in row] for row in sheet.iter_rows())


def _layout(path: Path, sheet: Any) -> tuple[list[str], bool]:
    """The ranges of merged cells, which openpyxl leaves out when it streams, and any pictures."""
    ranges = []
    has_drawing = False
    with ZipFile(path) as archive, archive.open(sheet._worksheet_path) as file:  # noqa: SLF001
        for _, element in iterparse(file):
            ranges += [element.attrib["ref"]] if element.tag.endswith("}mergeCell") else []
            has_drawing |= element.tag.endswith("}drawing")
            element.clear()
        pictures = sum(name.startswith("xl/media/") for name in archive.namelist())
    return ranges, has_drawing and pictures > 1  # One alone is a logo.


def _unmerged(table: Iterator[list[Any]], ranges: list[str], start: int) -> Iterator[list[Any]]:
    """A merged cell is stored in its first row alone, and holds for each row below the header."""
    from openpyxl.utils import range_boundaries

    beginning: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by row: column, and last row
    for column, first, _, last in map(range_boundaries, ranges):
        beginning[first].append((column - 1, last))
    held: dict[int, tuple[Any, int]] = {}  # by column: the value, and its last row
    for number, cells in enumerate(table, 1):
        held = {column: each for column, each in held.items() if each[1] >= number}
        for column, (value, _) in held.items() if any(cells) else ():
            cells += [""] * (column + 1 - len(cells))
            cells[column] = value
        for column, last in beginning.get(number, ()) if number > start + 1 else ():
            held[column] = (cells[column] if column < len(cells) else ""), last
        yield cells


def _padded(table: Iterator[list[Any]], start: int, name: str) -> Iterator[tuple[str, list[Any]]]:
    """A sheet stores no blank cells at a row's end, and a note beside the table is not in it."""
    width = 0
    for number, cells in enumerate(islice(table, start, None), start + 1):
        width = width or len(cells)
        yield f"{name}:{number}", (cells + [""] * width)[:width]


def _shown(cell: Any) -> str | Unreadable:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return Unreadable(f"holds the error {value}")
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), value))
    if isinstance(value, bool):
        return str(value).upper()
    style = cell.number_format
    if isinstance(value, date | datetime) and style.lower().replace("\\", "") == "yyyy-mm-dd":
        return value.isoformat()[:10]
    if isinstance(value, int | float):
        if style in ("General", "@"):
            return str(value) if isinstance(value, int) else f"{value:.15g}"
        if parts := _NUMBER_FORMAT.fullmatch(style):
            return _formatted(value, **parts.groupdict(""))
    return Unreadable(f"is a number or date shown as {style}. Store that column as text")


def _formatted(value: float, groups: str, whole: str, places: str, percent: str) -> str:
    number = Decimal(str(value)).scaleb(len(places) + 2 * len(percent))
    number = number.to_integral_value(ROUND_HALF_UP).scaleb(-len(places))
    width = len(whole) + bool(places) + len(places) + (number < 0)
    return f"{number:0{width}{',' * bool(groups)}.{len(places)}f}{percent}"
