"""Write a table whose text a spreadsheet will not run."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

from sweeper.core.files import replacing
from sweeper.core.knob import label

_FORMULA = re.compile(r"'*[-=+@\t\r]")  # A spreadsheet would run a cell that starts so.


def write_csv(
    path: Path, header: Iterable[str], rows: Iterable[Iterable[object]], encoding: str = "utf-8"
) -> None:
    # JSON can hold half of a surrogate pair, which no encoding can.
    with (
        replacing(path) as partial,
        partial.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        # The writer quotes only the line breaks that it would write itself.
        quoting = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
        writer.writerow(map(_cell, header))
        for row in rows:
            cells = list(map(_cell, row))
            (quoting if any("\r" in cell for cell in cells) else writer).writerow(cells)


def unescaped(cell: str) -> str:
    """The text that a cell was written for."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _cell(value: object) -> str:
    if isinstance(value, str) and _FORMULA.match(value):
        return f"'{value}"
    return "" if value is None else label(value)
