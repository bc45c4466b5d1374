"""A task's trainings. Each is run once and kept in a file, so that replaying a search is cheap."""

import json
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.goal.tasks import Task
from sweeper.core.files import Json
from sweeper.core.knobs import TrialConfig
from sweeper.core.stopping import StopSwitch
from sweeper.data.sampled import Sample
from sweeper.spec.load import spec_from_dict
from sweeper.spec.rules import Rules

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from sweeper.training.preparation import Prepared

CHECKPOINTS = (1 / 9, 1 / 3)  # of a full training, where Hyperband looks at its loss
# The tokens lie in SQLite, which only the thread that opened it may read.
_THREAD = ThreadPoolExecutor(1)


class Curves:
    def __init__(self, task: Task, data: Path, folder: Path) -> None:
        self.task, self._file = task, folder / f"{task.name}.curves.jsonl"
        self.space = task.space(data, folder)
        self.spec = spec_from_dict(self.space)
        lines = self._file.read_text().splitlines() if self._file.exists() else []
        self._known = {tuple(found["key"]): found for found in map(json.loads, lines)}

    def training(self, rank: int, rate: float, share: float = 1, seed: int = 0) -> Json:
        """The goal's training on that share of the rows. `seed` draws adapters and order."""
        if (key := (rank, rate, share, seed)) not in self._known:
            self._known[key] = {"key": key} | _THREAD.submit(self._measure, *key).result()
            with self._file.open("a") as file:
                file.write(json.dumps(self._known[key]) + "\n")
        return self._known[key]

    @cached_property
    def _prepared(self) -> tuple["Prepared", "PreTrainedModel"]:
        import torch

        from sweeper.models.loading import load_base
        from sweeper.training.preparation import prepare

        data = prepare(self.spec.tokenization(self.spec.sources[0]))
        return data, load_base(data.facts.source, "none", torch.float32, "cpu")

    @cached_property
    def prepared_study(self) -> tuple[Rules, Sample]:
        return _THREAD.submit(lambda: self._study).result()

    @cached_property
    def _study(self) -> tuple[Rules, Sample]:
        from sweeper.devices.opening import open_device

        data = self._prepared[0]
        sample = data.sample(self.spec.sample_sizes())
        rules = Rules(open_device("cpu"), {data.facts.source.name: data.facts}, sample.has_pairs)
        return rules, sample

    def _measure(self, rank: int, rate: float, share: float, seed: int) -> Json:
        from sweeper.models.adapters import make_trainable
        from sweeper.training.loop import Diverged, Schedule, TrainingLoop
        from sweeper.training.state import TrainingState
        from sweeper.training.trainer import Trainer

        (data, base), (rules, sample), task = self._prepared, self._study, self.task
        name, device = data.facts.source.name, rules.device
        point = self.space["space"] | {"model": name, "lora_rank": rank, "learning_rate": rate}
        config = rules.resolve(point)
        assert isinstance(config, TrialConfig)
        part = replace(data.train.stream(0).first(round(share * len(data.train))), seed=seed)
        examples = task.epochs * len(part)
        trainer = Trainer(make_trainable(base, config, seed), config, device, task.max_length)
        schedule = Schedule(
            lambda done: part.between(done, examples), examples, len(part), seed, []
        )
        run = TrainingLoop(trainer, schedule, TrainingState(), Path(os.devnull))
        looks = [round(place * run.total_steps) for place in CHECKPOINTS if share == 1 and not seed]
        found: Json = {"rows": len(part), "train_losses": run.state.train_losses, "checkpoints": []}
        trainer.prepare(sample.eval)
        looking = 0.0
        start = time.process_time()  # Run it on one thread, and other programs do not count.
        try:
            for _ in run.steps(StopSwitch(None), math.inf):
                if run.state.step in looks:
                    before = time.process_time()
                    found["checkpoints"].append(trainer.evaluate(sample.eval).loss)
                    looking += time.process_time() - before
        except Diverged:
            return found | {"loss": math.inf, "seconds": time.process_time() - start - looking}
        score = trainer.evaluate(sample.eval)
        return found | {
            "loss": score.loss,
            "example_nats": [example["eval_loss"][0] for example in score.examples],
            "seconds": time.process_time() - start - looking,
        }
