"""Train the frontier's best trials for longer, since short trials do not pick the winner."""

import time
from collections.abc import Callable
from dataclasses import replace

from sweeper.core.measures import SPEED
from sweeper.core.sharing import loss_key
from sweeper.reporting.terminal import Terminal
from sweeper.reporting.words import result
from sweeper.search.setup import Setup
from sweeper.search.store import StudyStore
from sweeper.spec.schema import FINALIST_LENGTH
from sweeper.study.running import RunningTrial
from sweeper.study.trial import Trial
from sweeper.workers.messages import RunTrial
from sweeper.workers.pool import WorkerPool


def train_finalists(
    setup: Setup,
    store: StudyStore,
    pool: WorkerPool,
    terminal: Terminal,
    publish: Callable[[], None],
) -> None:
    def rank(trial: Trial) -> tuple[float, float]:
        return store.manifest.loss.badness(trial.result), SPEED.badness(trial.result)

    # Trials that share a loss would train alike, so one of each kind goes first.
    best_first = sorted(store.snapshot().frontier, key=rank)
    firsts = {loss_key(trial.config): trial.number for trial in reversed(best_first)}
    best_first.sort(key=lambda trial: trial.number not in firsts.values())

    examples = FINALIST_LENGTH * setup.budget.train_examples
    done = {finalist.number for finalist in store.finalists if finalist.state != "failed"}
    for trial in best_first[: setup.search.finalists]:
        if trial.number in done:
            continue
        terminal.status(f"Training finalist #{trial.number} on {examples:,} examples")
        job = replace(
            setup.job(trial.config), train_examples=examples, cost=trial.result.cost(trial.number)
        )
        started = time.time()
        live = RunningTrial(trial.number, trial.config, started, is_longer=True)
        try:
            longer = pool.call(RunTrial(job), on_progress=terminal.follow(live))
        finally:
            terminal.forget(started)
        finalist = replace(trial, outcome=longer, started=started, seconds=time.time() - started)
        store.add_finalist(finalist)
        terminal.say(f"Finalist #{trial.number} -> {result(finalist)}")
        publish()
