"""Both searches over the measured grid, each trial charged the seconds that it really costs."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

from benchmarks.search import handwritten
from benchmarks.search.grid import KNOBS, Grid
from sweeper.core.knobs import TrialConfig
from sweeper.core.outcomes import Completed, Outcome, OutOfMemory, Stopped
from sweeper.core.sharing import cost_key, loss_key
from sweeper.search.planner import Planner
from sweeper.search.store import StudyStore
from sweeper.study.trial import Trial
from sweeper.training.early_stop import is_hopeless
from sweeper.workers.job import Job

Numbers = tuple[float, float, float]  # speed, memory and loss
Step = tuple[float, TrialConfig, str]  # seconds spent, on what, and the state that it ended in


class Replay:
    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        peaks = sorted(cost.peak_memory_bytes for cost in grid.costs.values())
        self.limit = int(median(peaks))  # Half of the space is too large.
        fitting = np.array([it for config in grid.configs() if (it := self.numbers(config))])
        costs = fitting * [-1, 1, 1]
        self._best, self._span = costs.min(0), np.ptp(costs, axis=0)
        self._whole = self._volume(fitting.tolist())
        sample = next(iter(grid.setup.samples.values()))
        self._timed_tokens = sum(map(len, sample.timed))
        self._train_tokens = sum(map(len, sample.train))

    def numbers(self, config: TrialConfig) -> Numbers | None:
        result = self.grid.result(config)
        numbers = result.tokens_per_second, result.peak_memory_bytes, result.eval_loss
        return numbers if result.peak_memory_bytes <= self.limit else None

    def _volume(self, points: list[Any]) -> float:
        """Each objective is scaled from 0 (best) to 1 (worst that fits); the corner is at 1.1."""
        scaled = (np.array(points).reshape(-1, 3) * [-1, 1, 1] - self._best) / self._span
        xs, ys = (np.unique([*scaled[:, axis], 1.1]) for axis in (0, 1))
        covers = (scaled[:, 0] <= xs[:-1, None, None]) & (scaled[:, 1] <= ys[None, :-1, None])
        heights = np.where(covers, 1.1 - scaled[:, 2], 0).max(-1)
        return float(np.diff(xs) @ heights @ np.diff(ys))

    def share(self, configs: list[TrialConfig]) -> float:
        return self._volume([self.numbers(config) for config in configs]) / self._whole

    def until_target(self, steps: Iterator[Step]) -> tuple[float, list[Step]]:
        """The seconds until 95% of the whole grid's hypervolume, and the trials up to then."""
        taken, found = [], []
        for step in steps:
            taken.append(step)
            found += [step[1]] if step[2] == "complete" else []
            if found and self.share(found) >= 0.95:
                return sum(seconds for seconds, *_ in taken), taken
        return math.inf, taken

    def script_seconds(self, config: TrialConfig, trainer: str) -> float:
        seconds, fits = self.grid.seconds, self.numbers(config) is not None
        if trainer == "sweeper":
            return seconds["load"][config.quantization] + fits * self._training_seconds(config)
        trl = seconds["trl"][cost_key(config)]
        training = trl["train"] * self._train_tokens / self._timed_tokens + trl["eval"]
        return trl["load"] + fits * training  # Running out of memory costs it only the load.

    def script(self, seed: int, trainer: str) -> Iterator[Step]:
        start = self.grid.seconds["start"]["imports and data"]
        for point in handwritten.search(KNOBS, seed, lambda it: self.numbers(self.grid.config(it))):
            config = self.grid.config(point)
            state = "complete" if self.numbers(config) else "oom"
            yield start + self.script_seconds(config, trainer), config, state
            start = 0

    def sweeper(self, seed: int) -> Iterator[Step]:
        """The product's own planner, its thinking on the clock. Only the worker is replayed."""
        grid, seconds, setup = self.grid, self.grid.seconds, self.grid.setup
        manifest = replace(setup.manifest, memory_limit_bytes=self.limit)
        setup = replace(setup, seed=seed, manifest=manifest)
        store = StudyStore("sqlite:///:memory:", "replay", setup.domains, manifest)
        planner, loaded = Planner(setup, store, lambda _: None), "none"
        charges = [
            seconds["start"]["imports and data"],
            seconds["load"]["none"],
            seconds["baseline"]["none"],
        ]

        def predict(config: TrialConfig) -> int:
            charges.append(seconds["predict"][cost_key(config)])
            return grid.predicted[cost_key(config)]

        start = time.perf_counter()
        while proposal := planner.propose([], predict):
            job = proposal.job
            if not (job.cost and job.loss) and job.config.quantization != loaded:
                charges.append(seconds["load"][loaded := job.config.quantization])
            outcome, took = self._run(job)
            number = store.begin(proposal.point, job.config)
            store.finish(Trial(number, job.config, outcome, 0, took, proposal.predicted_bytes))
            yield (
                sum(charges) + took + time.perf_counter() - start,
                job.config,
                store.trials[-1].state,
            )
            charges.clear()
            start = time.perf_counter()

    def _training_seconds(self, config: TrialConfig) -> float:
        speed = self.grid.costs[cost_key(config)].tokens_per_second
        return self.grid.seconds["loss"][loss_key(config)] / speed

    def _run(self, job: Job) -> tuple[Outcome, float]:
        config, truth = job.config, self.grid.result(job.config)
        # Every probe is charged the longer timing, though the product shortens some.
        took = 0.0 if job.cost else self.grid.seconds["cost"][cost_key(config)]
        if not self.numbers(config):
            return OutOfMemory("forward", ""), took
        cost = job.cost or self.grid.costs[cost_key(config)]
        curve, rivals = truth.train_losses, [it for it in job.rivals if it.can_stop(cost)]
        for done in range(1, len(curve) + 1) if not job.loss else []:
            if any(is_hopeless(curve[:done], it.result.train_losses) for it in rivals):
                return Stopped("", curve[:done]), took + self._training_seconds(
                    config
                ) * done / len(curve)
        took += 0 if job.loss else self._training_seconds(config)
        return Completed.of(cost, job.loss or self.grid.losses[loss_key(config)]), took
