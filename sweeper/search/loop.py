"""Keep every worker busy with trials, until the budget or the space is used up."""

import re
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import cast

from sweeper.core.errors import InputError, ScorerError
from sweeper.core.knobs import PAIR_KNOBS, TrialConfig
from sweeper.core.outcomes import Completed, Failed, Interrupted, Outcome, OutOfMemory, Prediction
from sweeper.core.sharing import cost_key, family
from sweeper.reporting.terminal import Terminal
from sweeper.search.execution import known_cost, known_loss
from sweeper.search.sampler import RungSampler
from sweeper.search.setup import Setup
from sweeper.study.store import StudyStore
from sweeper.study.study import Study
from sweeper.study.trial import Trial
from sweeper.workers.job import Job
from sweeper.workers.messages import Predict, RunTrial
from sweeper.workers.pool import Worker, WorkerPool

_SAME_FAILURES = 3
_SCORED_FROM = 0.25  # of the goal's rows, for a trial to be given to the user's scorer
# For two losses to compare step by step.
_SAME_CURVE = ("model", "effective_batch_size", "retain_share", *PAIR_KNOBS)
_SAVING_SECONDS = 25  # for a last checkpoint. Schedulers commonly kill 30 s after their signal.


class RepeatedFailure(Exception):
    """More trials would only fail in the same way."""


class TrialLoop:
    def __init__(
        self,
        setup: Setup,
        store: StudyStore,
        pool: WorkerPool,
        terminal: Terminal,
        publish: Callable[[], None],
    ) -> None:
        self._setup = setup
        self._store = store
        self._pool = pool
        self._terminal = terminal
        self._publish = publish
        self._sampler = store.study.sampler = RungSampler(setup, self._predict)
        self._running: dict[Future[Outcome], tuple[Trial, Worker]] = {}
        self._failures: list[str] = []  # of the latest trials in a row
        self._lost: set[tuple[TrialConfig, float]] = set()

    def run(self) -> None:
        """Ask, run, tell."""
        store = self._store
        self._terminal.show_study(store.snapshot(), self._pool.switch.deadline)
        try:
            while True:
                worker = self._idle_worker()
                if worker and (planned := self._sampler.plan(store.snapshot())):
                    self._start(store.ask(planned), worker)
                elif self._running:
                    future = self._pool.switch.first_done(self._running)
                    trial = self._ended(future)
                    store.tell(trial)
                    self._terminal.end_trial(store.snapshot(), trial)
                    self._publish()
                    if isinstance(error := future.exception(), ScorerError):
                        raise error
                    self._notice_failures(trial.outcome)
                else:
                    return
        finally:
            self._stop_running()

    def _idle_worker(self) -> Worker | None:
        """None while a trial that has ended waits to be told, since the next may depend on it."""
        if any(future.done() for future in self._running):
            return None
        return self._free_worker()

    def _free_worker(self) -> Worker | None:
        busy = [worker for _, worker in self._running.values()]
        return next((worker for worker in self._pool.workers if worker not in busy), None)

    def _start(self, trial: Trial, worker: Worker) -> None:
        """A trial whose outcome is known already needs no worker."""
        future: Future[Outcome] = Future()
        self._running[future] = trial, worker
        study = self._store.snapshot()
        job = self._job(study, trial, worker) if trial.state == "running" else None
        if job is None:
            future.set_result(trial.outcome)
        elif job.cost and job.loss:
            future.set_result(Completed.of(job.cost, job.loss))
        else:
            sent = self._pool.send(RunTrial(job), worker, self._terminal.follow(study, trial))
            self._running[cast(Future[Outcome], sent)] = self._running.pop(future)

    def _job(self, study: Study, trial: Trial, worker: Worker) -> Job:
        spec = self._setup.spec
        config = trial.config
        is_long = trial.parent is not None
        paces = (each.result.yardstick_seconds for each in study.complete)
        job = replace(
            self._setup.job(config),
            cost=known_cost(study, config, is_long),
            loss=None if is_long else known_loss(study, config),
            # The first trial that is timed sets the pace that every later speed is stated at.
            yardstick_seconds=next(filter(None, paces), None),
        )
        if job.loss:
            return job
        # Under a goal, a training that starts slowly may still end best.
        may_stop = spec.search.stop_early and not spec.goal and not is_long
        rivals = {
            other.number: other.result
            for other in study.complete
            if other.number in study.frontier_numbers or family(other.config) == family(config)
            if all(getattr(other.config, name) == getattr(config, name) for name in _SAME_CURVE)
        }
        folder = self._setup.folder.training
        taken = [folder(t.config, t.fraction) for t in study.running if t.number != trial.number]
        return replace(
            job,
            examples=self._setup.read_examples(config, trial.fraction, worker),
            retained=self._setup.read_retained(config, trial.fraction, worker),
            rivals=rivals if may_stop else {},
            as_cheap=frozenset(
                t.number for t in study.complete if cost_key(t.config) == cost_key(config)
            ),
            # Generating takes long, and the shortest trainings' answers say little.
            scorer=self._setup.scorer if is_long or trial.fraction >= _SCORED_FROM else None,
            folder=None if (own := folder(config, trial.fraction)) in taken else own,
            is_full_length=bool(spec.goal) and trial.fraction == 1,
        )

    def _predict(self, config: TrialConfig) -> int | None:
        job = self._setup.job(config)
        request = Predict.of(job.source, config, self._setup.rules.device, job.sample)
        prediction = self._pool.call(request, self._free_worker())
        return prediction.total_bytes if isinstance(prediction, Prediction) else None

    def _ended(self, future: Future[Outcome]) -> Trial:
        """Nothing is retried for ever, or one configuration would block the study."""
        outcome: Outcome = Interrupted()
        error = future.exception() if future.done() else None
        if isinstance(error, ScorerError):
            outcome = Interrupted("its scorer failed, and its weights are kept")
        elif isinstance(error, InputError):
            outcome = Failed(str(error))
        elif future.done():
            outcome = future.result()
        trial, _ = self._running.pop(future)
        if isinstance(outcome, Interrupted) and future.done() and not self._pool.switch.is_set:
            if (trial.config, trial.fraction) in self._lost:
                outcome = Failed(f"{outcome.reason}, twice")
            self._lost.add((trial.config, trial.fraction))
        seconds = 0 if outcome.state == "predicted_oom" else time.time() - trial.started
        return replace(trial, outcome=outcome, seconds=seconds)

    def _stop_running(self) -> None:
        """Each worker gets the time to write a checkpoint."""
        if sent := [future for future in self._running if future.running()]:
            self._pool.interrupt()
            wait(sent, _SAVING_SECONDS)
        for future in list(self._running):
            self._store.tell(trial := self._ended(future))
            self._terminal.end_trial(self._store.snapshot(), trial)

    def _notice_failures(self, outcome: Outcome) -> None:
        if isinstance(outcome, Failed):
            self._failures.append(outcome.reason)
        elif isinstance(outcome, OutOfMemory) and outcome.external:
            self._failures.append(outcome.detail)
        elif outcome.state != "predicted_oom":
            self._failures.clear()
        latest = self._failures[-_SAME_FAILURES:]
        kinds = {re.sub(r"\d+", "", reason) for reason in latest}  # Sizes and addresses differ.
        if len(latest) == _SAME_FAILURES and len(kinds) == 1:
            raise RepeatedFailure(f"{_SAME_FAILURES} trials in a row failed: {latest[-1]}")
