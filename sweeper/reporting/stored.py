"""Read a study from its folder alone, with neither Optuna nor its database."""

import csv
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sweeper.errors import InputError
from sweeper.folder import Manifest, StudyFolder
from sweeper.knobs import KNOBS, TrialConfig
from sweeper.record import COLUMNS, NUMBERS
from sweeper.reporting.tables import unescape
from sweeper.spec.domains import Choice, Domain, parse_domain

_TEXT = ("state", "model", "reason")


@dataclass(frozen=True)
class StoredTrial:
    number: int
    state: str
    config: TrialConfig
    pareto: bool
    numbers: dict[str, float]  # by column; empty unless the trial is complete
    reason: str
    row: dict[str, Any]  # of trials.csv, each cell in its own type


@dataclass(frozen=True)
class StoredStudy:
    manifest: Manifest
    trials: list[StoredTrial]
    finalists: list[StoredTrial] = field(default_factory=list)

    @property
    def frontier(self) -> list[StoredTrial]:
        return [trial for trial in self.trials if trial.pareto and trial.numbers]

    @property
    def searched(self) -> dict[str, Domain]:
        written = self.manifest.space["space"]
        domains: dict[str, Domain] = {"model": Choice(tuple(self.manifest.models))}
        domains |= {name: parse_domain(name, value) for name, value in written.items()}
        return {k: v for k, v in domains.items() if not isinstance(v, Choice) or len(v.values) > 1}

    def epoch_seconds(self, trial: StoredTrial) -> float:
        tokens = self.manifest.models[trial.config.model]["data"]["tokens"]
        return tokens / trial.numbers["tokens_per_second"]


def open_study(path: Path) -> StoredStudy:
    folder = StudyFolder(path.expanduser())
    manifest = folder.manifest()
    for table in (folder.trials, folder.finalists):
        if not table.exists() and (table == folder.trials or _had_finalists(folder)):
            raise InputError(
                f"{table} is missing. `sweeper run` with the study's space and --out {path} "
                "writes it again from Optuna's database."
            )
    return StoredStudy(manifest, read_trials(folder.trials), read_trials(folder.finalists))


def _had_finalists(folder: StudyFolder) -> bool:
    try:
        return bool(json.loads(folder.curves.read_text())["finalists"])
    except (OSError, ValueError, KeyError):
        return False


def read_trials(path: Path) -> list[StoredTrial]:
    if not path.exists():
        return []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return [_trial(row) for row in csv.DictReader(file)]
    except (KeyError, ValueError, TypeError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Delete it, and `sweeper run` writes it again."
        ) from None


def _trial(cells: dict[str, str]) -> StoredTrial:
    row = {column: _value(column, cells.get(column)) for column in COLUMNS}
    knobs = {name: row[name] for name in KNOBS if row[name] is not None}
    columns = (*NUMBERS, "tokens_per_second_error", "bits_per_byte")
    return StoredTrial(
        int(cells["trial"]),
        cells["state"],
        TrialConfig(unescape(cells["model"]), **knobs),
        bool(row["pareto"]),
        {name: float(row[name]) for name in columns} if row["state"] == "complete" else {},
        row["reason"] or "",
        row,
    )


def _value(column: str, cell: str | None) -> Any:
    if not cell:
        return None
    if column in KNOBS:
        return KNOBS[column].check(unescape(cell))
    if column in _TEXT:
        return unescape(cell)
    if column == "pareto":
        return cell.lower() == "true"
    return round(float(cell)) if column.endswith(("trial", "_bytes")) else float(cell)
