"""Measure every cell of the grid once, with what each part of a trial costs in seconds."""

import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.goal.tasks import REPORTED
from benchmarks.search.handwritten import trl_trial
from sweeper.core.files import Json
from sweeper.core.knobs import TrialConfig
from sweeper.core.measures import Cost, Loss
from sweeper.core.outcomes import Completed
from sweeper.core.sharing import Key, cost_key, loss_key
from sweeper.search.identity import new_manifest
from sweeper.search.setup import Setup
from sweeper.spec.load import spec_from_dict
from sweeper.spec.rules import Rules
from sweeper.workers.messages import Predict, PrepareSample, RunTrial, ScoreUntrained

STEP = 8
KNOBS: dict[str, list[Any]] = {
    "batch_size": [1, 2, 4, 8],
    "checkpointing": [False, True],
    "quantization": ["none", "nf4"],
    "lora_rank": [2, 64],
    "learning_rate": [2e-4, 6e-4, 2e-3, 6e-3],
}


def space(data: Path, folder: Path) -> Json:
    """The model and the rows of a task that the search was not developed on."""
    return REPORTED[0].space(data, folder) | {
        "budget": {"trials": 128, "train_examples": 512, "eval_examples": 32},
        "space": KNOBS | {"effective_batch_size": STEP, "precision": "fp32"},
    }


@dataclass
class Grid:
    space: Json
    setup: Setup
    costs: dict[Key, Cost] = field(default_factory=dict)
    losses: dict[Key, Loss] = field(default_factory=dict)
    predicted: dict[Key, int] = field(default_factory=dict)
    seconds: dict[str, dict[Any, Any]] = field(default_factory=lambda: defaultdict(dict))

    def config(self, point: dict[str, Any]) -> TrialConfig:
        fixed = dict(model=self.space["model"], effective_batch_size=STEP, precision="fp32")
        config = self.setup.rules.resolve(fixed | point)
        assert config is not None
        return config

    def configs(self) -> list[TrialConfig]:
        return [self.config(dict(zip(KNOBS, it, strict=True))) for it in product(*KNOBS.values())]

    def result(self, config: TrialConfig) -> Completed:
        return Completed.of(self.costs[cost_key(config)], self.losses[loss_key(config)])


def measure(written: Json) -> Grid:
    from sweeper.devices.opening import open_device

    start, device, spec = time.perf_counter(), open_device("cpu"), spec_from_dict(written)
    from sweeper.workers.handler import Handler

    handler = Handler(device, lambda _: None)

    def timed(request: Any) -> tuple[Any, float]:
        start = time.perf_counter()
        return handler.handle(request).value, time.perf_counter() - start

    (facts, sample), _ = timed(
        PrepareSample(spec.tokenization(spec.sources[0]), spec.sample_sizes())
    )
    rules, samples = Rules(device, {facts.source.name: facts}), {(facts.source.name, ""): sample}
    manifest = new_manifest(spec, rules, samples)
    grid = Grid(
        written, Setup(spec.domains, spec.budget, spec.search, spec.seed, rules, samples, manifest)
    )
    grid.seconds["start"]["imports and data"] = time.perf_counter() - start
    some_loss = Loss(eval_loss=0, bits_per_byte=0, train_losses=[])
    for config in sorted(
        grid.configs(), key=lambda it: (it.quantization, it.checkpointing, -it.batch_size)
    ):
        job, key = grid.setup.job(config), cost_key(config)
        if config.quantization not in grid.seconds["baseline"]:
            first, again = (timed(ScoreUntrained(job))[1] for _ in range(2))
            grid.seconds["baseline"][config.quantization] = again
            grid.seconds["load"][config.quantization] = max(0.0, first - again)
        if key not in grid.costs:
            request = Predict(job.source, config, device, sample.longest, sample.eval)
            prediction, grid.seconds["predict"][key] = timed(request)
            grid.predicted[key] = prediction.total_bytes
            done, grid.seconds["cost"][key] = timed(RunTrial(replace(job, loss=some_loss)))
            grid.costs[key] = replace(done.cost(0), speed_from_trial=None)
            grid.seconds["trl"][key] = trl_trial(
                job.source.name, vars(config), STEP, sample.timed, sample.eval
            )
        if loss_key(config) not in grid.losses:
            done, seconds = timed(RunTrial(replace(job, cost=grid.costs[key])))
            grid.losses[loss_key(config)] = replace(done.loss(0), loss_from_trial=None)
            # In units of tokens, so that it can be scaled to the speed of any other settings.
            grid.seconds["loss"][loss_key(config)] = seconds * grid.costs[key].tokens_per_second
    return grid
