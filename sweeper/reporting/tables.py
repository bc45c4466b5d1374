"""trials.csv, frontier.csv and finalists.csv, and the training curves beside them."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sweeper.files import write_text
from sweeper.folder import StudyFolder
from sweeper.knobs import label
from sweeper.record import COLUMNS, Record

_FORMULA = re.compile(r"'*[-=+@\t\r]")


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
    curves = {"trials": _curves(records), "finalists": _curves(finalists)}
    write_text(folder.curves, json.dumps(curves))


def _curves(records: Sequence[Record]) -> dict[int, list[float]]:
    return {
        it.number: [round(loss, 4) for loss in losses]
        for it in records
        if (losses := getattr(it.outcome, "train_losses", None))
    }


def _write(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows([_cell(row[column]) for column in COLUMNS] for row in rows)
    write_text(path, text.getvalue())


def _cell(value: object) -> str:
    if isinstance(value, str) and _FORMULA.match(value):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return "" if value is None else label(value)


def unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
