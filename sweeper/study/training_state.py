"""training.json and the checkpoint that it names: all that a training needs to go on."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from uuid import uuid4

from sweeper.core.errors import InputError
from sweeper.core.files import Json, write_text

# Version 1 lacks `kept_step`, `scores`, and each evaluation's `exact_match`.
FORMAT_VERSION = 2
_NAME = "training.json"


@dataclass
class TrainingState:
    """How far a final training has come, and what it has measured so far."""

    settings: Json = field(default_factory=dict)  # what must not change until it is saved
    id: str = field(default_factory=lambda: uuid4().hex)
    step: int = 0
    saved: bool = False  # the model is in the folder, and the checkpoint is not needed
    train_losses: list[float] = field(default_factory=list)
    evaluations: list[dict[str, float]] = field(default_factory=list)
    samples: list[dict[str, str]] = field(default_factory=list)
    usage: Json = field(default_factory=dict)  # how to prompt and stop it; how it merged
    tokens: int = 0
    seconds: float = 0  # in optimizer steps
    peak_memory_bytes: int = 0
    heaviest: list[list[int]] = field(default_factory=list)  # batches metered so far, on a CPU
    kept_step: int | None = None  # whose weights were saved, if it was not the last
    scores: dict[str, float] = field(default_factory=dict)  # the user's scorer, before and after
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, folder: Path) -> "TrainingState":
        """The folder's, or a new one if the folder holds nothing that could be overwritten."""
        path = folder / _NAME
        if not path.exists():
            if folder.is_file() or any(
                not entry.name.startswith(".") for entry in folder.glob("*")
            ):
                raise InputError(f"{folder} is not an empty folder. Choose another --out.")
            return cls()
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
            if stored["format_version"] <= FORMAT_VERSION:
                return cls(**stored | {"format_version": FORMAT_VERSION})
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged, or is not sweeper's.") from None
        raise InputError(f"{folder} was written by a newer sweeper. Upgrade sweeper.")

    def require_same(self, settings: Json, folder: Path) -> None:
        """A training that has made steps goes on only under the same settings."""
        changes = [
            f"\n  - {name} was {value} and is now {settings[name]}"
            for name, value in self.settings.items()
            if self.step and name in settings and value != settings[name]
        ]
        if changes:
            raise InputError(
                f"{folder} holds a different training:{''.join(changes)}\n"
                "To start afresh, pass another --out."
            )
        if not self.step and any(self.settings.get(k) != v for k, v in settings.items()):
            vars(self).update(vars(TrainingState(self.settings)))
        self.settings = self.settings | settings

    def checkpoint(self, folder: Path, step: float | None = None) -> Path:
        return folder / f"checkpoint-{int(step or self.step)}"

    @property
    def kept_evaluation(self) -> dict[str, float]:
        return next(e for e in self.evaluations if e["step"] == (self.kept_step or self.step))

    def write(self, folder: Path) -> None:
        write_text(folder / _NAME, json.dumps(asdict(self), indent=1, ensure_ascii=False) + "\n")

    def check_checkpoint(self, folder: Path) -> None:
        path = self.checkpoint(folder)
        if self.step and not self.saved and not any(path.glob("[!.]*")):
            raise InputError(
                f"{path} is missing, so the training cannot go on from step {self.step:,}. "
                "Put it back, or start afresh with another --out."
            )
