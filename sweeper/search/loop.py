"""Run trials until the budget or the space is used up."""

import time
from collections.abc import Callable

from sweeper.knobs import TrialConfig
from sweeper.record import Record
from sweeper.reporting.terminal import Terminal
from sweeper.search.ledger import Ledger
from sweeper.search.planner import Planner
from sweeper.search.setup import Setup
from sweeper.trial import Completed, Interrupted, Outcome, Prediction
from sweeper.workers.messages import Predict, RunTrial
from sweeper.workers.pool import Pool


def run_trials(
    setup: Setup, ledger: Ledger, pool: Pool, terminal: Terminal, publish: Callable[[], None]
) -> None:
    def predict(config: TrialConfig) -> int | None:
        job = setup.job(config)
        request = Predict(
            job.source, config, setup.rules.device, job.sample.longest, job.sample.eval
        )
        prediction = pool.call(request)
        return prediction.total_bytes if isinstance(prediction, Prediction) else None

    planner = Planner(setup, ledger, terminal.end_trial)
    while ledger.used < setup.spec.budget.trials:
        pool.switch.check()
        if (proposal := planner.propose([], predict)) is None:
            terminal.say("Every configuration that might fit has been tried.")
            return
        job = proposal.job
        number, started = ledger.begin(proposal.point, job.config), time.time()
        terminal.begin_trial(number, job.config)
        outcome: Outcome = Interrupted()
        try:
            if job.cost and job.loss:
                outcome = Completed.of(job.cost, job.loss)
            else:
                outcome = pool.call(RunTrial(job), terminal.advance)
        finally:
            seconds = time.time() - started
            record = Record(number, job.config, outcome, started, seconds, proposal.predicted_bytes)
            ledger.finish(record)
            terminal.end_trial(record)
        publish()
