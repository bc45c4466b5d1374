"""A full-length training that a search keeps, so that `sweeper train` need not run it again."""

import json
import shutil
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from sweeper.core import evaluations
from sweeper.core.evaluations import Evaluation
from sweeper.core.files import write_text
from sweeper.data.example import Example
from sweeper.training.parallel.replicated import save_weights
from sweeper.training.trainer import Trainer

_RECORD = "record.json"  # It is written last, so a folder that has it is whole.
_SO_FAR = "so-far.json"  # the same up to the last checkpoint, while the training is unfinished
CHECKPOINT_SECONDS = 300


@dataclass
class KeptTraining:
    """Its folder also holds the weights of the best evaluation and of the last, by step."""

    train_losses: list[float] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    tokens: int = 0
    seconds: float = 0

    @classmethod
    def read(cls, folder: Path, name: str = _RECORD) -> "KeptTraining | None":
        path = folder / name
        return cls(**json.loads(path.read_text())) if path.exists() else None


class Keeper:
    """Evaluates when `sweeper train` would, and saves what that command could keep.

    Making one takes the trainer back to the last checkpoint, if the training was cut short.
    """

    def __init__(
        self, trainer: Trainer, scored: list[Example], steps: int, metric: str, folder: Path
    ) -> None:
        self._trainer, self._scored, self._steps = trainer, scored, steps
        self._metric, self._folder, self._kept = metric, folder, KeptTraining()
        (folder / _RECORD).unlink(missing_ok=True)
        so_far = KeptTraining.read(folder, _SO_FAR)
        if so_far and self._checkpoint(len(so_far.train_losses)).exists():
            trainer.parallelism.load(trainer, self._checkpoint(len(so_far.train_losses)))
            self._kept = so_far
        else:
            self._kept.evaluations.append(trainer.evaluate(scored).at(0))
        self._start = self._saved_at = time.perf_counter()

    @property
    def train_losses(self) -> list[float]:
        return list(self._kept.train_losses)

    def after_step(self, loss: float, tokens: int) -> None:
        kept, size = self._kept, self._trainer.config.effective_batch_size
        kept.train_losses.append(loss)
        kept.tokens += tokens
        kept.seconds += time.perf_counter() - self._start
        if evaluations.is_due(step := len(kept.train_losses), self._steps, len(self._scored), size):
            kept.evaluations.append(self._trainer.evaluate(self._scored).at(step))
            best = int(
                evaluations.best_of(kept.evaluations, self._metric, len(self._scored))["step"]
            )
            if step in (best, self._steps):
                save_weights(self._trainer, self._folder / str(step))
            if step == best:
                for older in kept.evaluations[:-1]:
                    shutil.rmtree(self._folder / str(int(older["step"])), ignore_errors=True)
        if step == self._steps:
            write_text(self._folder / _RECORD, json.dumps(asdict(kept)))
            (self._folder / _SO_FAR).unlink(missing_ok=True)
            self._delete_checkpoints_but(step)
        elif time.perf_counter() - self._saved_at >= CHECKPOINT_SECONDS:
            self._checkpoint(step).mkdir(parents=True, exist_ok=True)
            self._trainer.parallelism.save(self._trainer, self._checkpoint(step))
            write_text(self._folder / _SO_FAR, json.dumps(asdict(kept)))
            self._delete_checkpoints_but(step)
            self._saved_at = time.perf_counter()
        self._start = time.perf_counter()

    def _checkpoint(self, step: int) -> Path:
        return self._folder / f"checkpoint-{step}"

    def _delete_checkpoints_but(self, step: int) -> None:
        for path in set(self._folder.glob("checkpoint-*")) - {self._checkpoint(step)}:
            shutil.rmtree(path)
