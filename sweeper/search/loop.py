"""Run trials until the budget or the space is used up."""

import time
from collections.abc import Callable

from sweeper.knobs import TrialConfig
from sweeper.record import Record
from sweeper.reporting.terminal import Terminal
from sweeper.search.ledger import Ledger
from sweeper.search.sampler import candidates
from sweeper.search.setup import Setup
from sweeper.spec.rules import Point
from sweeper.trial import Interrupted, Outcome
from sweeper.workers.messages import RunTrial
from sweeper.workers.pool import Pool


def run_trials(
    setup: Setup, ledger: Ledger, pool: Pool, terminal: Terminal, publish: Callable[[], None]
) -> None:
    while sum(record.uses_budget for record in ledger.records) < setup.spec.budget.trials:
        pool.switch.check()
        if (proposal := _propose(setup, ledger)) is None:
            terminal.say("Every configuration in the space has been tried.")
            return
        point, config = proposal
        number, started = ledger.begin(point, config), time.time()
        terminal.begin_trial(number, config)
        outcome: Outcome = Interrupted()
        try:
            outcome = pool.call(RunTrial(setup.job(config)), terminal.advance)
        finally:
            ledger.finish(Record(number, config, outcome, started, time.time() - started))
            terminal.end_trial(ledger.records[-1])
        publish()


def _propose(setup: Setup, ledger: Ledger) -> tuple[Point, TrialConfig] | None:
    tried = {record.config for record in ledger.records if record.uses_budget}
    for record in ledger.records:
        if record.config not in tried:
            return ledger.params[record.number], record.config
    for point in candidates(ledger, setup.spec.domains, setup.spec.seed):
        config = setup.rules.resolve(point)
        if config and config not in tried:
            return point, config
    return None
