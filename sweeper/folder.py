"""The study folder: where each file is, and the record of what the study measures."""

import io
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from sweeper.errors import InputError
from sweeper.files import write_text

FORMAT_VERSION = 2  # Version 1 lacks the yardstick, and is otherwise the same.


@dataclass
class Manifest:
    """study.json. What the numbers depend on is fixed when the study is created."""

    id: str
    name: str
    space: dict[str, Any]  # as resolved: absolute paths, and every default filled in
    device: dict[str, Any]
    memory_limit_bytes: int
    versions: dict[str, str]
    models: dict[str, dict[str, Any]]  # by name: revision, architecture, and the data's summary
    baselines: dict[str, dict[str, Any]] = field(default_factory=dict)
    tracking: dict[str, str] = field(default_factory=dict)  # MLflow's uri, masked, and experiment
    format_version: int = FORMAT_VERSION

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
        write_text(self.space, text.getvalue())
        write_text(self._manifest, json.dumps(asdict(manifest), indent=2) + "\n")
