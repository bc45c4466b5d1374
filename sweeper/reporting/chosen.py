"""A picked trial, with what it takes to train it again."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sweeper.folder import StudyFolder
from sweeper.knobs import KNOBS
from sweeper.reporting.pick import Pick
from sweeper.reporting.stored import StoredStudy, StoredTrial, open_study
from sweeper.spec.load import load_spec
from sweeper.spec.schema import Spec
from sweeper.trial import ModelSource


@dataclass(frozen=True)
class Chosen:
    folder: StudyFolder
    study: StoredStudy
    trial: StoredTrial
    spec: Spec
    source: ModelSource  # at the revision that the study measured

    @classmethod
    def open(cls, path: Path, pick: Pick) -> "Chosen":
        study, folder = open_study(path), StudyFolder(path.expanduser())
        trial, spec = pick.of(study), load_spec(folder.space)
        name, models = trial.config.model, study.manifest.models
        source = spec.sources[list(models).index(name)]
        source = replace(source, name=name, revision=models[name]["revision"])
        return cls(folder, study, trial, spec, source)

    @property
    def data(self) -> dict[str, Any]:
        """The summary of the data as the study read it."""
        return self.study.manifest.models[self.source.name]["data"]

    def point(self, device_name: str) -> dict[str, Any]:
        """The trial's knobs. On another device, what the space left to `auto` is chosen anew."""
        manifest = self.study.manifest
        moved = device_name != manifest.device["name"]
        auto = [k for k in KNOBS if moved and manifest.space["space"].get(k) == "auto"]
        return vars(self.trial.config) | dict.fromkeys(auto, "auto")
