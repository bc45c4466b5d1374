"""A picked trial, with what it takes to train it again."""

from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sweeper.errors import InputError
from sweeper.folder import StudyFolder
from sweeper.knobs import KNOBS
from sweeper.reporting.pick import Pick
from sweeper.reporting.stored import StoredStudy, StoredTrial, open_study
from sweeper.spec.load import load_spec, spec_from_dict
from sweeper.spec.schema import Spec
from sweeper.trial import ModelSource
from sweeper.whereabouts import Whereabouts


@dataclass(frozen=True)
class Chosen:
    folder: StudyFolder
    study: StoredStudy
    trial: StoredTrial
    spec: Spec
    source: ModelSource  # at the revision that the study measured
    whereabouts: Whereabouts
    moves: list[str]  # a sentence for each file that was found in a new place

    @classmethod
    def open(cls, path: Path, pick: Pick, trust_remote_code: bool = False) -> "Chosen":
        study, folder = open_study(path), StudyFolder(path.expanduser())
        trial, whereabouts = pick.of(study), Whereabouts.of(folder)
        spec, moves = _stored_spec(folder, whereabouts)
        if spec.trust_remote_code and not (trust_remote_code or whereabouts.is_where_made):
            raise InputError(
                f"The study in {path} was not made here, and its trust_remote_code would run code "
                f"from {', '.join(source.location for source in spec.model)}. If you have read "
                "that code and trust it, pass --trust-remote-code."
            )
        name, models = trial.config.model, study.manifest.models
        source = spec.sources[list(models).index(name)]
        source = replace(source, name=name, revision=models[name]["revision"])
        return cls(folder, study, trial, spec, source, whereabouts, moves)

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


def _stored_spec(folder: StudyFolder, whereabouts: Whereabouts) -> tuple[Spec, list[str]]:
    """The study's space, with its files where they are now."""
    moves = []

    def moved(name: str) -> str:
        if not Path(name).is_absolute():  # a hub id, or a share to hold out
            return name
        if found := whereabouts.find(Path(name)):
            if found != Path(name):
                moves.append(f"Using {found}, which the study knew as {name}")
            return str(found)
        raise InputError(
            f"The study needs {name}, which is missing. Copy it along with the study's folder, so "
            f"that the two lie as they did, or write its new path into {folder.space}."
        )

    def follow_move(written: dict[str, Any]) -> None:
        data = written.get("data") or {}
        for section, key in ((written, "model"), (data, "train"), (data, "eval")):
            if isinstance(names := section.get(key), list):
                section[key] = [moved(str(name)) for name in names]
            elif isinstance(names, str):
                section[key] = moved(names)

    if folder.space.exists():
        spec = load_spec(folder.space, edit=follow_move)
    else:
        follow_move(written := deepcopy(whereabouts.manifest.space))
        spec = spec_from_dict(written)
    return spec.split_by_text() if whereabouts.manifest.split == "text" else spec, moves
