"""trials.csv, frontier.csv and finalists.csv."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sweeper.files import write_text
from sweeper.folder import StudyFolder
from sweeper.knobs import label
from sweeper.record import COLUMNS, Record


def write_tables(
    folder: StudyFolder,
    records: Sequence[Record],
    on_frontier: set[int],
    finalists: Sequence[Record],
) -> None:
    rows = [it.row(it.number in on_frontier) for it in sorted(records, key=lambda it: it.number)]
    _write(folder.trials, rows)
    _write(folder.frontier, (row for row in rows if row["pareto"]))
    if finalists:
        _write(folder.finalists, (it.row(pareto=False) for it in finalists))


def _write(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows([_cell(row[column]) for column in COLUMNS] for row in rows)
    write_text(path, text.getvalue())


def _cell(value: object) -> str:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return "" if value is None else label(value)
