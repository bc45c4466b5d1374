"""Train the frontier's best trials for longer, since short trials do not pick the winner."""

import time
from collections.abc import Callable
from dataclasses import replace

from sweeper.reporting.terminal import Terminal
from sweeper.reporting.words import result
from sweeper.search.ledger import Ledger
from sweeper.search.setup import Setup
from sweeper.search.sharing import Key, Known, loss_key
from sweeper.workers.messages import RunTrial
from sweeper.workers.pool import Pool


def train_finalists(
    setup: Setup, ledger: Ledger, pool: Pool, terminal: Terminal, publish: Callable[[], None]
) -> None:
    numbers = ledger.frontier()
    on_frontier = [pair for pair in Known(ledger.records).complete if pair[0].number in numbers]
    on_frontier.sort(
        key=lambda pair: (getattr(pair[1], ledger.loss_name), -pair[1].tokens_per_second)
    )
    # Trials that share a loss would train alike, so one of each kind goes first.
    firsts: dict[Key, int] = {}
    for record, _ in on_frontier:
        firsts.setdefault(loss_key(record.config), record.number)
    on_frontier.sort(key=lambda pair: pair[0].number not in firsts.values())

    for record, outcome in on_frontier[: setup.spec.search.finalists]:
        if any(it.number == record.number and it.state != "failed" for it in ledger.finalists):
            continue
        examples = setup.spec.finalist_examples
        terminal.status(f"Training finalist #{record.number} on {examples:,} examples")
        job = replace(
            setup.job(record.config), train_examples=examples, cost=outcome.cost(record.number)
        )
        started = time.time()
        longer = pool.call(RunTrial(job))
        finalist = replace(record, outcome=longer, started=started, seconds=time.time() - started)
        ledger.add_finalist(finalist)
        terminal.say(f"Finalist #{record.number} -> {result(finalist)}")
        publish()
