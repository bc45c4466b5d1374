"""The study's folder: its files, whether it lies where it was made, and opening it."""

import io
import json
import shutil
import sqlite3
from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path

from ruamel.yaml import YAML

from sweeper.core.errors import InputError
from sweeper.core.files import write_text
from sweeper.core.knobs import KNOBS, RECIPE, TrialConfig
from sweeper.study import migrate, status
from sweeper.study.manifest import FORMAT_VERSION, Manifest
from sweeper.study.study import Study
from sweeper.study.tables import write_tables
from sweeper.study.trial import Trial


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path = path.expanduser()
        self.database = path / "optuna.db"
        self.log = path / "worker.log"
        self.record = path / "trials.json"  # a copy of Optuna's trials, for reading without it
        self.trials = path / "trials.csv"
        self.report = path / "report.html"
        self.picture = path / "frontier.png"
        self.space = path / "space.resolved.yaml"
        self._manifest = path / "study.json"
        self._trainings = path / "full-trainings"
        tables = [self.trials, path / "frontier.csv", path / "finalists.csv"]
        self.artifacts = [*tables, self.space, self.report, self.picture]  # which MLflow gets too

    def open(self) -> Study:
        """From the folder's plain files alone, with neither Optuna nor its database."""
        manifest = self.manifest()
        if not self.record.exists():
            return Study(manifest, migrate.trials_in_tables(self.path, manifest))
        try:
            return Study(manifest, map(migrate.trial, json.loads(self.record.read_bytes())))
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{self.record} is damaged. `sweeper run` with the study's space and --out "
                f"{self.path} writes it again from Optuna's database."
            ) from None

    def write(self, study: Study) -> None:
        write_text(self.record, json.dumps([trial.to_json() for trial in study.ended]))
        write_tables(study, self.path)

    def training(self, config: TrialConfig, fraction: float) -> Path:
        """Where a training of those settings and that length has its checkpoints."""
        values = ((name, getattr(config, name)) for name in sorted(RECIPE))
        own = [(k, v) for k, v in values if k not in KNOBS or v != KNOBS[k].default]
        return self._trainings / sha256(ascii((own, float(fraction))).encode()).hexdigest()[:16]

    def migrate_trainings(self, study: Study) -> None:
        with suppress(OSError):  # In a folder that cannot be written, they are trained anew.
            for trial, old in migrate.kept_trainings(study, self._trainings):
                old.rename(self.training(trial.config, 1))

    def delete_trainings_but(self, kept: Collection[Trial]) -> None:
        needed = {self.training(trial.config, trial.fraction) for trial in kept}
        for path in set(self._trainings.glob("[0-9a-f]" * 16)) - needed:
            shutil.rmtree(path, ignore_errors=True)

    def check_usable(self) -> None:
        """A new study may not overwrite a file, or join the trials of one that it cannot check."""
        if self.read_manifest():
            return
        ours = *self.artifacts, self.record, self.path / "curves.json", self._trainings
        found = [path.name for path in ours if path.exists()]
        if (self.path / status.NAME).exists() and not status.Status.read(self.path):
            found.append(status.NAME)
        if self.database.exists() and not _is_unused(self.database):
            found.append(self.database.name)
        if found:
            raise InputError(
                f"{self.path} holds {', '.join(found)} but no study.json, so a study can neither "
                "start nor go on there. Choose another --out, or put study.json back."
            )

    def manifest(self) -> Manifest:
        if not (manifest := self.read_manifest()):
            raise InputError(f"{self.path} is not a study folder: it has no study.json.")
        return manifest

    def read_manifest(self) -> Manifest | None:
        if not self._manifest.exists():
            return None
        try:
            stored = json.loads(self._manifest.read_text(encoding="utf-8"))
            if stored["format_version"] <= FORMAT_VERSION:
                return migrate.manifest(stored, self.path)
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self._manifest} is damaged, or is not sweeper's.") from None
        raise InputError(
            f"{self.path} has study format {stored['format_version']}, and this sweeper reads up "
            f"to {FORMAT_VERSION}. Upgrade sweeper."
        )

    def write_manifest(self, manifest: Manifest) -> None:
        text = io.StringIO()
        yaml = YAML()
        yaml.default_flow_style = None
        yaml.width = 1000
        yaml.dump(manifest.space, text)
        write_text(self._manifest, json.dumps(asdict(manifest), indent=2) + "\n")
        write_text(self.space, text.getvalue())


def open_study(path: Path) -> Study:
    return StudyFolder(path).open()


def _is_unused(path: Path) -> bool:
    """Optuna's database is made before study.json, so a first run that fails leaves it empty."""
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            return not database.execute("SELECT 1 FROM studies").fetchone()
    except sqlite3.DatabaseError:
        return False
