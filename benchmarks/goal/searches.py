"""Each search, replayed over a task's measured trainings. All get the same budget."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import optuna
from optuna.storages import InMemoryStorage

from benchmarks.goal.curves import CHECKPOINTS, Curves
from benchmarks.goal.tasks import RANKS, RATES
from sweeper.core.knobs import TrialConfig
from sweeper.core.measures import Cost, Loss
from sweeper.core.outcomes import Completed, Prediction, Stopped
from sweeper.core.stopping import StopSwitch
from sweeper.data.example import Example
from sweeper.reporting.terminal import Terminal
from sweeper.search.identity import new_manifest
from sweeper.search.loop import TrialLoop
from sweeper.search.setup import Setup
from sweeper.spec.load import spec_from_dict
from sweeper.study.folder import StudyFolder
from sweeper.study.forecast import Estimate
from sweeper.study.pick import Pick
from sweeper.study.store import StudyStore
from sweeper.workers.messages import Predict, RunTrial
from sweeper.workers.pool import WorkerPool

_SHORT = 1 / 16  # of the goal: the trials of a study that has none


@dataclass(frozen=True)
class Found:
    rank: int
    rate: float
    cost: float  # in full trainings
    estimate: Estimate | None = None


def sweeper(curves: Curves, budget: float, seed: int, prefer: str = "goal", **search: str) -> Found:
    """The product's own loop, sampler, Optuna study and pick. Only the worker is replayed."""
    task, written = curves.task, curves.space | {"seed": seed, "search": search}
    if prefer == "goal":
        written |= {"goal": {"epochs": task.epochs}, "budget": {"full_trainings": budget}}
    else:
        written |= {"budget": {"trials": round(budget / _SHORT)}}
    spec, (rules, sample) = spec_from_dict(written), curves.prepared_study
    samples = {(name, ""): sample for name in rules.models}
    manifest = new_manifest(spec, rules, samples)
    for name in rules.models:
        manifest.baselines[name] = {"eval_loss": curves.training(1, 0, _SHORT)["loss"]}
    worker = _ReplayedWorker(curves, prefer == "goal")
    pool = WorkerPool(Path(os.devnull), StopSwitch(None))
    pool.add(worker)
    known = spec, rules, samples, manifest, StudyFolder(Path(os.devnull))
    setup = Setup(*known, worker.read_examples, pool.switch.check)
    store = StudyStore(InMemoryStorage(), task.name, manifest)
    TrialLoop(setup, store, pool, Terminal(quiet=True), publish=lambda: None).run()
    study, pick = store.snapshot(), Pick(prefer=prefer)
    config, found = pick.of(study).config, pick.recommendation(study)
    cost = study.work_done if found else len(study.trainings) * _SHORT
    return Found(config.lora_rank, config.learning_rate, cost, found and found.estimate)


class _ReplayedWorker:
    """Every rank counts as equally fast, and its memory grows with it."""

    alive = True

    def __init__(self, curves: Curves, has_goal: bool) -> None:
        self._curves = curves
        self._has_goal = has_goal
        self._share = _SHORT

    def read_examples(self, config: TrialConfig, share: float, worker: object) -> list[Example]:
        self._share = share if self._has_goal else _SHORT
        return []

    def call(self, request: Predict | RunTrial, on_progress: object) -> object:
        if isinstance(request, Predict):
            return Prediction(request.config.lora_rank, 0, 0, 0, lower_bound=False)
        config = request.job.config
        found = self._curves.training(config.lora_rank, config.learning_rate, self._share)
        if not math.isfinite(found["loss"]):
            return Stopped("diverged")
        cost = Cost(
            tokens_per_second=1, tokens_per_second_error=0, peak_memory_bytes=config.lora_rank
        )
        loss = Loss(metrics={"eval_loss": found["loss"]}, example_nats=found["example_nats"])
        return Completed.of(request.job.cost or cost, loss)


def hyperband(curves: Curves, budget: float, seed: int) -> Found:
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
        return Found(rank, rate, spent())

    for _ in range(200):
        asked = study.ask()
        pair = _suggest(asked)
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


def _suggest(trial: optuna.Trial) -> tuple[int, float]:
    rank = trial.suggest_int("rank", 0, len(RANKS) - 1)
    return RANKS[rank], RATES[trial.suggest_int("rate", 0, len(RATES) - 1)]
