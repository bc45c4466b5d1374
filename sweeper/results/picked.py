"""A picked trial, with what it takes to train it again."""

from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

from sweeper.core.errors import InputError
from sweeper.core.files import Json
from sweeper.core.knobs import KNOBS
from sweeper.core.models import ModelSource
from sweeper.results.folder import StudyFolder
from sweeper.results.location import StudyLocation
from sweeper.results.pick import Pick
from sweeper.results.study import Study
from sweeper.results.tables import open_study
from sweeper.results.trial import Trial
from sweeper.spec.load import load_spec, spec_from_dict
from sweeper.spec.schema import Spec


@dataclass(frozen=True)
class PickedTrial:
    """What `train` and `export` start from."""

    folder: StudyFolder
    study: Study
    trial: Trial
    spec: Spec
    source: ModelSource  # at the revision that the study measured
    location: StudyLocation
    moves: list[str]  # a sentence for each file that was found in a new place

    @classmethod
    def open(cls, path: Path, pick: Pick, trust_remote_code: bool = False) -> "PickedTrial":
        study, folder = open_study(path), StudyFolder(path.expanduser())
        trial, location = pick.of(study), StudyLocation.of(folder)
        spec, moves = _stored_spec(folder, location)
        if spec.trust_remote_code and not (trust_remote_code or location.is_where_made):
            raise InputError(
                f"The study in {path} was not made here, and its trust_remote_code would run code "
                f"from {', '.join(source.location for source in spec.model)}. If you have read "
                "that code and trust it, pass --trust-remote-code."
            )
        name, models = trial.config.model, study.manifest.models
        source = spec.sources[list(models).index(name)]
        source = replace(source, name=name, revision=models[name]["revision"])
        return cls(folder, study, trial, spec, source, location, moves)

    @property
    def data(self) -> Json:
        """The summary of the data as the study read it."""
        return self.study.manifest.models[self.source.name]["data"]

    def point(self, device_name: str) -> Json:
        """The trial's knobs. On another device, what the space left to `auto` is chosen anew."""
        manifest = self.study.manifest
        moved = device_name != manifest.device["name"]
        auto = [k for k in KNOBS if moved and manifest.space["space"].get(k) == "auto"]
        return vars(self.trial.config) | dict.fromkeys(auto, "auto")


def _stored_spec(folder: StudyFolder, location: StudyLocation) -> tuple[Spec, list[str]]:
    """The study's space, with its files where they are now."""
    moves = []

    def moved(name: str) -> str:
        if not Path(name).is_absolute():  # a hub id, or a share to hold out
            return name
        if found := location.find(Path(name)):
            if found != Path(name):
                moves.append(f"Using {found}, which the study knew as {name}")
            return str(found)
        raise InputError(
            f"The study needs {name}, which is missing. Copy it along with the study's folder, so "
            f"that the two lie as they did, or write its new path into {folder.space}."
        )

    def follow_move(written: Json) -> None:
        data = written.get("data") or {}
        for section, key in ((written, "model"), (data, "train"), (data, "eval")):
            if isinstance(names := section.get(key), list):
                section[key] = [moved(str(name)) for name in names]
            elif isinstance(names, str):
                section[key] = moved(names)

    if folder.space.exists():
        spec = load_spec(folder.space, edit=follow_move)
    else:
        follow_move(written := deepcopy(location.manifest.space))
        spec = spec_from_dict(written)
    return spec.as_format_1() if location.manifest.split == "text" else spec, moves
