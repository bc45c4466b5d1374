"""The study folder: where each file is, and whether a study may be written there."""

import io
import json
import sqlite3
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from ruamel.yaml import YAML

from sweeper.core.errors import InputError
from sweeper.core.files import Json, write_text
from sweeper.study import status
from sweeper.study.manifest import FORMAT_VERSION, Manifest


class StudyFolder:
    """The paths of one study's files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.database, self.log = path / "optuna.db", path / "worker.log"
        self.trials, self.frontier = path / "trials.csv", path / "frontier.csv"
        self.finalists, self.curves = path / "finalists.csv", path / "curves.json"
        self.report, self.picture = path / "report.html", path / "frontier.png"
        self.space, self._manifest = path / "space.resolved.yaml", path / "study.json"
        tables = [self.trials, self.frontier, self.finalists]
        self.artifacts = [*tables, self.space, self.report, self.picture]  # which MLflow gets too

    def kept_training(self, trial: int) -> Path:
        return self.path / "full-trainings" / f"trial-{trial}"

    def home(self) -> Json:
        return {"path": str(self.path.resolve()), "inode": self.path.stat().st_ino}

    def check_usable(self) -> None:
        """A new study may not overwrite a file, or join the trials of one that it cannot check."""
        if self.read_manifest():
            return
        found = [
            path.name
            for path in (*self.artifacts, self.curves, self.kept_training(0).parent)
            if path.exists()
        ]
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
                return Manifest(**stored)
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self._manifest} is damaged, or is not sweeper's.") from None
        raise InputError(
            f"{self.path} has study format {stored['format_version']}, and this sweeper reads up "
            f"to {FORMAT_VERSION}. Upgrade sweeper."
        )

    def write_manifest(self, manifest: Manifest) -> None:
        text, yaml = io.StringIO(), YAML()
        yaml.default_flow_style, yaml.width = None, 1000
        yaml.dump(manifest.space, text)
        write_text(self._manifest, json.dumps(asdict(manifest), indent=2) + "\n")
        write_text(self.space, text.getvalue())


def _is_unused(path: Path) -> bool:
    """Optuna's database is made before study.json, so a first run that fails leaves it empty."""
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            return not database.execute("SELECT 1 FROM studies").fetchone()
    except sqlite3.DatabaseError:
        return False
