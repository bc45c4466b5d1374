"""Write and read trials.csv, frontier.csv and finalists.csv, and the loss curves beside them."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from sweeper.core.errors import InputError
from sweeper.core.files import Json, write_text
from sweeper.core.knob import label
from sweeper.core.knobs import KNOBS
from sweeper.study.folder import StudyFolder
from sweeper.study.study import Study
from sweeper.study.trial import COLUMNS, Trial

_FORMULA = re.compile(r"'*[-=+@\t\r]")  # A spreadsheet would run a cell that starts so.
_TEXT_COLUMNS = ("state", "model", "reason")


def write_tables(folder: StudyFolder, study: Study) -> None:
    _write(folder.trials, map(study.row, study.trials))
    _write(folder.frontier, map(study.row, study.frontier))
    if study.finalists:
        _write(folder.finalists, (trial.to_row(pareto=False) for trial in study.finalists))
    curves = {"trials": _curves(study.trials), "finalists": _curves(study.finalists)}
    write_text(folder.curves, json.dumps(curves))


def open_study(path: Path) -> Study:
    """From the folder's plain files alone, with neither Optuna nor its database."""
    folder = StudyFolder(path.expanduser())
    manifest, curves = folder.manifest(), {}
    with suppress(OSError, ValueError):  # The tables can do without them.
        curves = json.loads(folder.curves.read_text(encoding="utf-8"))
    tables = {"trials": folder.trials, "finalists": folder.finalists}
    for name, table in tables.items():
        if not table.exists() and (name == "trials" or curves.get(name)):
            raise InputError(
                f"{table} is missing. `sweeper run` with the study's space and --out {path} "
                "writes it again from Optuna's database."
            )
    return Study(manifest, *(read_trials(tables[name], curves.get(name, {})) for name in tables))


def read_trials(path: Path, curves: Json) -> list[Trial]:
    if not path.exists():
        return []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.DictReader(file)
            return [Trial.from_row(_parsed(row), curves) for row in rows]
    except (KeyError, ValueError, TypeError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Delete it, and `sweeper run` writes it again."
        ) from None


def _curves(trials: Sequence[Trial]) -> Json:
    return {trial.key: trial.curves for trial in trials if trial.curves}


def _write(path: Path, rows: Iterable[Json]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows([_cell(row[column]) for column in COLUMNS] for row in rows)
    write_text(path, text.getvalue())


def _cell(value: object) -> str:
    if isinstance(value, str) and _FORMULA.match(value):
        return f"'{value}"
    return "" if value is None else label(value)


def _parsed(cells: dict[str, str]) -> Json:
    """The filled cells, each in its own type. `pareto` follows from the numbers."""
    row: Json = {}
    for column in COLUMNS:
        if not (cell := cells.get(column)) or column == "pareto":
            continue
        cell = cell.removeprefix("'") if _FORMULA.match(cell) else cell
        if column in KNOBS:
            row[column] = KNOBS[column].check(cell)
        elif column in _TEXT_COLUMNS:
            row[column] = cell
        else:
            row[column] = (
                round(float(cell)) if column.endswith(("trial", "_bytes")) else float(cell)
            )
    return row
