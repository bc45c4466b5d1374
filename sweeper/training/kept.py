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


@dataclass
class KeptTraining:
    """Its folder also holds the weights of the best evaluation and of the last, by step."""

    train_losses: list[float] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    tokens: int = 0
    seconds: float = 0

    @classmethod
    def read(cls, folder: Path) -> "KeptTraining | None":
        path = folder / _RECORD
        return cls(**json.loads(path.read_text())) if path.exists() else None


class Keeper:
    """Evaluates when `sweeper train` would, and saves what that command could keep."""

    def __init__(
        self, trainer: Trainer, scored: list[Example], steps: int, metric: str, folder: Path
    ) -> None:
        self._trainer, self._scored, self._steps = trainer, scored, steps
        self._metric, self._folder, self._kept = metric, folder, KeptTraining()
        (folder / _RECORD).unlink(missing_ok=True)
        self._kept.evaluations.append(trainer.evaluate(scored).at(0))
        self._start = time.perf_counter()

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
        self._start = time.perf_counter()
