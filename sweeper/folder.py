"""The study folder: where each file is, and the record of what the study measures."""

import io
import json
import sqlite3
from contextlib import closing
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from pathlib import Path, PurePath
from typing import Any

from ruamel.yaml import YAML

from sweeper.errors import InputError
from sweeper.files import write_text
from sweeper.spec.schema import DataSpec

# Version 1 lacks the yardstick, `split`, `home`, and each model's `scored`.
FORMAT_VERSION = 2


@dataclass
class Manifest:
    """study.json. What the numbers depend on is fixed when the study is created."""

    id: str
    name: str
    space: dict[str, Any]  # as resolved: absolute paths, and every default filled in
    device: dict[str, Any]
    memory_limit_bytes: int
    versions: dict[str, str]
    models: dict[str, dict[str, Any]]  # by name: revision, architecture, data, scored
    baselines: dict[str, dict[str, Any]] = field(default_factory=dict)
    tracking: dict[str, str] = field(default_factory=dict)  # MLflow's uri, masked, and experiment
    split: str = "text"  # what is hashed to hold a row out: its "text", or the "row" as written
    home: dict[str, Any] = field(default_factory=dict)  # the folder's path and inode
    format_version: int = FORMAT_VERSION

    @property
    def experiment(self) -> str:
        return self.tracking.get("experiment", self.name)

    @property
    def data_settings(self) -> dict[str, object]:
        """What is under `data`, in a form that is short and that a move leaves alone."""
        defaults = {name: setting.default for name, setting in DataSpec.model_fields.items()}
        settings = defaults | self.space["data"]
        for key in ("train", "eval"):
            if not isinstance(written := settings[key], float):
                names = written if isinstance(written, list) else [written]
                settings[key] = ", ".join(PurePath(name).name for name in names)
        if template := settings["chat_template"]:
            settings["chat_template"] = f"digest {sha256(template.encode()).hexdigest()[:8]}"
        if template := settings["prompt_template"]:
            settings["prompt_template"] = repr(template)
        return {
            f"data.{key}": "unset" if value is None else value for key, value in settings.items()
        }

    @property
    def loss_name(self) -> str:
        """The third objective. Losses per token compare only between equal tokenizations."""
        digests = {model["data"]["digest"] for model in self.models.values()}
        return "bits_per_byte" if len(digests) > 1 else "eval_loss"


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.database, self.log = path / "optuna.db", path / "worker.log"
        self.trials, self.frontier = path / "trials.csv", path / "frontier.csv"
        self.finalists, self.curves = path / "finalists.csv", path / "curves.json"
        self.report, self.picture = path / "report.html", path / "frontier.png"
        self.space, self._manifest = path / "space.resolved.yaml", path / "study.json"

    def home(self) -> dict[str, Any]:
        return {"path": str(self.path.resolve()), "inode": self.path.stat().st_ino}

    def check_usable(self) -> None:
        """A new study may not overwrite a file, or join the trials of one that it cannot check."""
        if self.read_manifest():
            return
        tables = [self.trials, self.frontier, self.finalists, self.curves]
        written = [*tables, self.report, self.picture, self.space]
        found = [path.name for path in written if path.exists()]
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
