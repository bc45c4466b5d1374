"""Keep every worker busy with trials until the budget or the space is used up."""

import re
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import cast

from sweeper.core.errors import InputError
from sweeper.core.knobs import TrialConfig
from sweeper.core.outcomes import Completed, Failed, Interrupted, Outcome, OutOfMemory, Prediction
from sweeper.reporting.terminal import Terminal
from sweeper.results.trial import Trial
from sweeper.search.planner import Planner, Proposal
from sweeper.search.setup import Setup
from sweeper.search.store import StudyStore
from sweeper.workers.messages import Predict, RunTrial
from sweeper.workers.pool import Worker, WorkerPool

_SAME_FAILURES = 3


class RepeatedFailure(Exception):
    """More trials would only fail in the same way."""


@dataclass(frozen=True)
class _Running:
    """A trial that a worker has."""

    number: int
    proposal: Proposal
    worker: Worker
    started: float


class TrialLoop:
    """Ask the planner for a trial, run it on a worker, tell the store, and publish."""

    def __init__(
        self,
        setup: Setup,
        store: StudyStore,
        pool: WorkerPool,
        terminal: Terminal,
        publish: Callable[[], None],
    ) -> None:
        self._setup, self._store, self._pool = setup, store, pool
        self._terminal, self._publish = terminal, publish
        self._planner = Planner(setup, store, terminal.end_trial)
        self._running: dict[Future[Outcome], _Running] = {}
        self._failures: list[str] = []
        self._lost: set[TrialConfig] = set()

    def run(self) -> None:
        try:
            while self._start_trials():
                future = self._pool.switch.first_done(self._running)
                outcome = self._outcome(future)
                self._finish(self._running.pop(future), outcome)
                self._publish()
                self._notice_failures(outcome)
        finally:
            for future, trial in self._running.items():
                has_ended = future.done() and not future.exception()
                self._finish(trial, future.result() if has_ended else Interrupted())
        if self._store.used < self._setup.budget.trials:
            self._terminal.say("Every configuration that might fit has been tried.")

    def _start_trials(self) -> bool:
        """False once nothing is running and nothing is left to start."""
        while self._store.used + len(self._running) < self._setup.budget.trials:
            self._pool.switch.check()
            busy = [trial.worker for trial in self._running.values()]
            if not (
                worker := next((each for each in self._pool.workers if each not in busy), None)
            ):
                break
            configs = [trial.proposal.job.config for trial in self._running.values()]
            if not (proposal := self._planner.propose(configs, partial(self._predict, worker))):
                break
            job = proposal.job
            trial = _Running(
                self._store.begin(proposal.point, job.config), proposal, worker, time.time()
            )
            self._terminal.begin_trial(trial.number, job.config)
            if job.cost and job.loss:
                self._finish(trial, Completed.of(job.cost, job.loss))
                self._publish()
            else:
                future = self._pool.send(RunTrial(job), worker, self._terminal.advance)
                self._running[cast(Future[Outcome], future)] = trial
        return bool(self._running)

    def _predict(self, worker: Worker, config: TrialConfig) -> int | None:
        self._pool.switch.check()
        job, device = self._setup.job(config), self._setup.rules.device
        request = Predict(job.source, config, device, job.sample.longest, job.sample.eval)
        prediction = self._pool.call(request, worker)
        return prediction.total_bytes if isinstance(prediction, Prediction) else None

    def _outcome(self, future: Future[Outcome]) -> Outcome:
        """Nothing here is retried for ever, or one configuration would block the study."""
        if isinstance(error := future.exception(), InputError):
            return Failed(str(error))
        outcome, config = future.result(), self._running[future].proposal.job.config
        if isinstance(outcome, Interrupted) and not self._pool.switch.is_set:
            if config in self._lost:
                return Failed(f"{outcome.reason}, twice")
            self._lost.add(config)
        return outcome

    def _finish(self, trial: _Running, outcome: Outcome) -> None:
        config, predicted = trial.proposal.job.config, trial.proposal.predicted_bytes
        seconds = time.time() - trial.started
        finished = Trial(trial.number, config, outcome, trial.started, seconds, predicted)
        self._store.finish(finished)
        self._terminal.end_trial(finished)

    def _notice_failures(self, outcome: Outcome) -> None:
        if isinstance(outcome, Failed):
            self._failures.append(outcome.reason)
        elif isinstance(outcome, OutOfMemory) and outcome.external:
            self._failures.append(outcome.detail)
        else:
            self._failures.clear()
        if len(self._failures) >= _SAME_FAILURES:
            # Sizes and addresses differ from trial to trial.
            kinds = {re.sub(r"\d+", "", reason) for reason in self._failures[-_SAME_FAILURES:]}
            if len(kinds) == 1:
                raise RepeatedFailure(
                    f"{_SAME_FAILURES} trials in a row failed: {self._failures[-1]}"
                )
