"""The real script, loop and Optuna, over a made-up worker whose numbers are known."""

import math
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from optuna.storages import InMemoryStorage

from sweeper.core.measures import Cost, Loss
from sweeper.core.outcomes import Completed, Fault, Measured, OutOfMemory, Prediction, Stopped
from sweeper.core.stopping import StopSwitch
from sweeper.data.sampled import DataSummary, Sample
from sweeper.reporting.terminal import Terminal
from sweeper.search.identity import new_manifest
from sweeper.search.loop import TrialLoop
from sweeper.search.script import Search
from sweeper.search.setup import Setup, outside_the_space
from sweeper.search.warm_start import WarmStart
from sweeper.spec.load import spec_from_dict
from sweeper.spec.rules import Rules
from sweeper.study.folder import StudyFolder
from sweeper.study.store import StudyStore
from sweeper.workers.messages import Predict
from sweeper.workers.pool import WorkerPool
from tests.spec.test_rules import CPU, LLAMA

MB, ROWS, WIDTH = 10**6, 3200, 256
RATES = {"low": 1e-4, "high": 1e-2, "log": True}
GRID = {"batch_size": [1, 2, 4, 8], "checkpointing": [False, True], "learning_rate": [1e-4, 1e-3]}


def memory(config):
    return MB * (
        (50 if config.quantization == "nf4" else 100)
        + config.lora_rank
        + config.batch_size * (10 if config.checkpointing else 100)
    )


class MadeUpWorker:
    alive = True
    calls = -1  # trials that it was sent
    requests: ClassVar[list] = []  # of the latest search

    def __init__(self, bias, errors, loss, speed_error):
        self._loss, self._speed_error = loss, speed_error
        self._bias, self._errors = bias, dict(errors)

    def interrupt(self):
        pass

    def call(self, request, on_progress):
        self.requests.append(request)
        if isinstance(request, Predict):
            return Prediction(memory(request.config) * self._bias, 0, 0, 0, lower_bound=False)
        job, config = request.job, request.job.config
        number = self.calls = self.calls + 1
        if isinstance(fault := self._errors.get(number), Fault):
            return fault
        own, *others = (self._cost(job, config.under(it)) for it in (config.execution, *job.others))
        if isinstance(own, OutOfMemory):
            return own
        value = job.loss or self._loss(config, job.examples / config.epochs / ROWS)
        loss = (
            value
            if isinstance(value, Loss)
            else Loss(metrics={"eval_loss": value, "bits_per_byte": value})
        )
        if not math.isfinite(loss.eval_loss):
            return Measured(Stopped("diverged: the loss is nan at step 1"))
        return Measured(Completed.of(job.cost or own, loss), others)

    def _cost(self, job, config):
        if memory(config) > job.memory_limit_bytes:
            return OutOfMemory("forward", "")
        speed = (50 + config.batch_size) * (0.7 if config.checkpointing else 1)
        speed *= (1 - config.lora_rank / 10**4) * (1 if config.padding_free else 0.5)
        return Cost(
            tokens_per_second=speed * (0.9 if config.quantization == "nf4" else 1),
            tokens_per_second_error=speed * self._speed_error,
            peak_memory_bytes=memory(config),
            yardstick_seconds=job.yardstick_seconds or 1 + self.calls,
        )


def plain_loss(config, share):
    return 1 + abs(math.log10(config.learning_rate) + 3) + 1 / config.lora_rank


def search(
    space, trials=100, limit=10**4, bias=1.0, seed=0, model="m", errors=(), loss=plain_loss,
    goal=None, budget=None, workers=1, storage=None, switch=None, publish=None,
    baseline=None, warm_start=None, untrained=None, width=WIDTH, speed_error=0, **search,
):  # fmt: skip
    """Returns the study's store. `errors` has a fault for the nth trial that a worker is sent."""
    written = dict(model=model, space=space, search=search, seed=seed, budget={"trials": trials})
    written["baseline"] = baseline
    if goal is not None:
        written |= dict(goal=goal, budget={"full_trainings": 2} | (budget or {}))
    spec = spec_from_dict(written | {"device": {"memory_limit": limit * MB}}, needs_data=False)
    spec = spec.sized(0, 64)
    rules = Rules(CPU, {source.name: replace(LLAMA, width=width) for source in spec.model})
    sample = Sample([], [], 1, [], DataSummary(ROWS, 0, 10 * ROWS, 0, 0, 0, ""))
    samples = {(name, ""): sample for name in rules.models}
    manifest = new_manifest(spec, rules, samples)
    manifest.baselines = {name: {"eval_loss": untrained} for name in rules.models if untrained}
    pool = WorkerPool(Path("unused"), switch or StopSwitch(None))

    warm_start = (warm_start or WarmStart()).under(manifest.memory_limit_bytes, goal is not None)
    known = spec, rules, samples, manifest, StudyFolder(Path("unused"))
    setup = Setup(*known, pool.switch.check, warm_start=warm_start)
    store = StudyStore(storage or InMemoryStorage(), "s", manifest)
    manifest.outside = outside_the_space(store.snapshot().trials, setup)
    MadeUpWorker.requests.clear()
    for _ in range(workers):
        pool.add(MadeUpWorker(bias, errors, loss, speed_error))
    Search(TrialLoop(setup, store, pool, Terminal(quiet=True), publish or (lambda: None))).run()
    return store
