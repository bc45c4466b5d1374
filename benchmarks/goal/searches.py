"""Each search, replayed over a task's measured trainings. All get the same budget."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import optuna
from optuna.storages import InMemoryStorage

from benchmarks.goal.curves import CHECKPOINTS, Curves
from benchmarks.goal.tasks import Task
from sweeper.core.measures import Cost, Loss
from sweeper.core.outcomes import Completed, Measured, Prediction, Stopped
from sweeper.core.stopping import StopSwitch
from sweeper.reporting.terminal import Terminal
from sweeper.search.identity import new_manifest
from sweeper.search.loop import TrialLoop
from sweeper.search.script import Search
from sweeper.search.setup import Setup
from sweeper.spec.load import spec_from_dict
from sweeper.study.folder import StudyFolder
from sweeper.study.pick import Pick
from sweeper.study.store import StudyStore
from sweeper.workers.messages import Predict, RunTrial
from sweeper.workers.pool import WorkerPool


@dataclass(frozen=True)
class Found:
    rank: int
    rate: float
    work: float = 1  # in full trainings, with the pick's own
    clock: float = 1  # the same by the seconds of training and scoring


def sweeper(curves: Curves, seed: int, budget: float | str = "auto") -> Found:
    """The product's own script, loop, Optuna study and pick. Only the worker is replayed."""
    task = curves.task
    written = curves.space | {"seed": seed, "goal": {"epochs": task.epochs}}
    written["budget"] = written["budget"] | {"full_trainings": budget}
    spec, (rules, sample) = spec_from_dict(written), curves.prepared_study
    samples = {(name, ""): sample for name in rules.models}
    manifest = new_manifest(spec, rules, samples)
    worker = _ReplayedWorker(curves)
    pool = WorkerPool(Path(os.devnull), StopSwitch(None))
    pool.add(worker)
    known = spec, rules, samples, manifest, StudyFolder(Path(os.devnull))
    setup = Setup(*known, pool.switch.check)
    store = StudyStore(InMemoryStorage(), task.name, manifest)
    Search(TrialLoop(setup, store, pool, Terminal(quiet=True), publish=lambda: None)).run()
    study = store.snapshot()
    config = Pick().of(study).config
    full = curves.training(config.lora_rank, config.learning_rate)
    is_trained = any(trial.fraction == 1 for trial in study.trainings)
    seconds = worker.seconds + (0 if is_trained else full["seconds"])
    work = study.work_done + (not is_trained)
    return Found(config.lora_rank, config.learning_rate, work, seconds / full["seconds"])


class _ReplayedWorker:
    """Every rank counts as equally fast, and its memory grows with it."""

    alive = True

    def __init__(self, curves: Curves) -> None:
        self._curves = curves
        self.seconds = 0.0

    def call(self, request: Predict | RunTrial, on_progress: object) -> object:
        if isinstance(request, Predict):
            return Prediction(request.config.lora_rank, 0, 0, 0, lower_bound=False)
        config = request.job.config
        rows = request.job.sample.summary.train_examples
        share = 2 ** round(math.log2(request.job.rows / rows))
        found = self._curves.training(config.lora_rank, config.learning_rate, share)
        self.seconds += found["seconds"]
        if not math.isfinite(found["loss"]):
            return Measured(Stopped("diverged"))
        cost = Cost(
            tokens_per_second=1, tokens_per_second_error=0, peak_memory_bytes=config.lora_rank
        )
        loss = Loss(metrics={"eval_loss": found["loss"]}, example_nats=found["example_nats"])
        return Measured(Completed.of(request.job.cost or cost, loss))


def hyperband(curves: Curves, seed: int, budget: float = 2) -> Found:
    """Optuna's TPE with its Hyperband pruner, on trainings of the whole length.

    A repeated setting costs it nothing. Its pick is the lowest loss among those that went furthest.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=3, multivariate=True)
    pruner = optuna.pruners.HyperbandPruner(1, 9, reduction_factor=3)
    study = optuna.create_study(study_name=str(seed), sampler=sampler, pruner=pruner)
    reached: dict[tuple[int, float], tuple[float, float]] = {}

    def spent() -> float:
        return sum(length for length, _ in reached.values())

    def best() -> Found:
        rank, rate = min(reached, key=lambda pair: (-reached[pair][0], reached[pair][1]))
        work = spent() + 1 - reached[rank, rate][0]
        return Found(rank, rate, work, work)

    for _ in range(200):
        asked = study.ask()
        pair = _suggest(asked, curves.task)
        full = curves.training(*pair)
        losses = [*[*full["checkpoints"], math.inf, math.inf][:2], full["loss"]]
        for length, loss in zip((*CHECKPOINTS, 1), losses, strict=True):
            if (extra := length - reached.get(pair, (0, 0))[0]) > 0:
                if spent() + extra > budget + 1e-9:
                    return best()
                reached[pair] = (length, loss)
            asked.report(loss, round(9 * length))
            if length < 1 and asked.should_prune():
                study.tell(asked, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(asked, full["loss"])
    return best()


def _suggest(trial: optuna.Trial, task: Task) -> tuple[int, float]:
    rank = trial.suggest_int("rank", 0, len(task.ranks) - 1)
    return task.ranks[rank], task.rates[trial.suggest_int("rate", 0, len(task.rates) - 1)]
