"""Keep every worker busy with trials until the budget or the space is used up."""

import math
import re
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

from sweeper.core.errors import InputError
from sweeper.core.knobs import TrialConfig
from sweeper.core.outcomes import Completed, Failed, Interrupted, Outcome, OutOfMemory, Prediction
from sweeper.reporting.terminal import Terminal
from sweeper.search.goal.planner import GoalPlanner
from sweeper.search.planner import Planner, Proposal
from sweeper.search.setup import Setup
from sweeper.search.store import StudyStore
from sweeper.study.running import RunningTrial
from sweeper.study.trial import Trial
from sweeper.workers.job import Job
from sweeper.workers.messages import Predict, RunTrial
from sweeper.workers.pool import Worker, WorkerPool

_SAME_FAILURES = 3
_SCORED_FROM = 0.25  # of the goal's rows, for a trial to be given to the user's scorer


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
        keep_in: Callable[[int], Path] | None = None,
    ) -> None:
        """`keep_in` gives the folder for the weights of a trial's full-length training."""
        self._setup, self._store, self._pool = setup, store, pool
        self._terminal, self._publish, self._keep_in = terminal, publish, keep_in
        planner = Planner(setup, store, terminal.end_trial, pool.switch.check)
        self._planner = GoalPlanner(setup, store, planner) if setup.manifest.goal else planner
        self._running: dict[Future[Outcome], _Running] = {}
        self._failures: list[str] = []
        self._lost: set[TrialConfig] = set()

    def run(self) -> None:
        self._terminal.begin_study(before := self._store.snapshot(), self._pool.switch.deadline)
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
        if not self._setup.manifest.goal and self._has_trials_left():
            self._terminal.say("Every configuration that might fit has been tried.")
        elif self._store.snapshot() == before:
            key = "full_trainings" if self._has_trials_left() else "trials"
            self._terminal.say(f"Nothing more fits in the budget. To go on, raise budget.{key}.")

    def _has_trials_left(self) -> bool:
        started = sum(not each.proposal.longer_than for each in self._running.values())
        return self._store.used + started < (self._setup.most_trials or math.inf)

    def _start_trials(self) -> bool:
        """False once nothing is running and nothing is left to start."""
        while self._has_trials_left():
            self._pool.switch.check()
            taken = [each.worker for each in self._running.values()]
            if not (idle := [worker for worker in self._pool.workers if worker not in taken]):
                break
            busy = [each.proposal for each in self._running.values()]
            if not (proposal := self._planner.propose(busy, partial(self._predict, idle[0]))):
                break
            self._start(proposal, idle[0])
        return bool(self._running)

    def _start(self, proposal: Proposal, worker: Worker) -> None:
        job, shorter = self._with_examples(proposal, worker), proposal.longer_than
        number = shorter.number if shorter else self._store.begin(proposal.point, job.config)
        trial = _Running(number, proposal, worker, time.time())
        self._terminal.begin_trial(number, job.config, proposal.share if shorter else None)
        if job.cost and job.loss:
            self._finish(trial, Completed.of(job.cost, job.loss))
            self._publish()
            return
        if proposal.share == 1 and self._keep_in and not job.loss:
            job = replace(job, keep_in=self._keep_in(number))
        live = RunningTrial(number, job.config, trial.started, proposal.share, bool(shorter))
        future = self._pool.send(RunTrial(job), worker, self._terminal.follow(live))
        self._running[cast(Future[Outcome], future)] = trial

    def _with_examples(self, proposal: Proposal, worker: Worker) -> Job:
        """Under a goal, each length has examples of its own."""
        job, read = proposal.job, self._setup.read_examples
        if job.loss or not (proposal.share and read):
            return job
        examples = read(job.config, proposal.share, worker)
        # Generating takes long, and the shortest trainings' answers say little.
        is_scored = proposal.longer_than or proposal.share >= _SCORED_FROM
        return replace(
            job,
            sample=replace(job.sample, train=examples),
            train_examples=len(examples),
            scorer=self._setup.scorer if is_scored else None,
        )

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
        self._terminal.forget(trial.started)
        proposal, seconds = trial.proposal, time.time() - trial.started
        facts = trial.started, seconds, proposal.predicted_bytes, proposal.share
        finished = Trial(trial.number, proposal.job.config, outcome, *facts)
        if not proposal.longer_than:
            self._store.finish(finished)
        elif not isinstance(outcome, Interrupted):
            self._store.add_finalist(finished)
        self._terminal.end_trial(finished, is_longer=bool(proposal.longer_than))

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
