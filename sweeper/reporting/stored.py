"""Read a study from its folder alone, with neither Optuna nor its database."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.errors import InputError
from sweeper.folder import Manifest, StudyFolder
from sweeper.knobs import KNOBS, TrialConfig
from sweeper.record import NUMBERS


@dataclass(frozen=True)
class StoredTrial:
    number: int
    state: str
    config: TrialConfig
    pareto: bool
    numbers: dict[str, float]  # by column; empty unless the trial is complete
    reason: str


@dataclass(frozen=True)
class StoredStudy:
    manifest: Manifest
    trials: list[StoredTrial]

    @property
    def frontier(self) -> list[StoredTrial]:
        return [trial for trial in self.trials if trial.pareto and trial.numbers]


def open_study(path: Path) -> StoredStudy:
    folder = StudyFolder(path.expanduser())
    if not (manifest := folder.read_manifest()):
        raise InputError(f"{path} is not a study folder: it has no study.json.")
    return StoredStudy(manifest, read_trials(folder.trials))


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


def _trial(row: dict[str, str]) -> StoredTrial:
    knobs: dict[str, Any] = {name: k.check(row[name]) for name, k in KNOBS.items() if row.get(name)}
    columns = (*NUMBERS, "tokens_per_second_error", "bits_per_byte")
    return StoredTrial(
        int(row["trial"]),
        row["state"],
        TrialConfig(row["model"].removeprefix("'"), **knobs),
        row["pareto"].lower() == "true",
        {name: float(row[name]) for name in columns} if row["state"] == "complete" else {},
        row["reason"],
    )
