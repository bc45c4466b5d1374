"""A whole run: set up, search, and publish the results."""

from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import optuna

from sweeper.files import replacing, sqlite_url
from sweeper.folder import Manifest, StudyFolder
from sweeper.record import Record
from sweeper.reporting.tables import write_tables
from sweeper.reporting.terminal import Terminal
from sweeper.search.baseline import measure_baselines
from sweeper.search.finalists import train_finalists
from sweeper.search.identity import check_same_space
from sweeper.search.ledger import Ledger
from sweeper.search.loop import run_trials
from sweeper.search.setup import Setup, set_up
from sweeper.spec.schema import Spec
from sweeper.tracking.location import tracking_uri
from sweeper.tracking.tracker import Tracker
from sweeper.workers.pool import Pool
from sweeper.workers.stopping import Stop, StopSwitch


@dataclass(frozen=True)
class Ending:
    manifest: Manifest | None  # None if the run stopped before the study began
    records: list[Record]
    finalists: list[Record]
    signal: int | None


def run_study(spec: Spec, out: Path, terminal: Terminal) -> Ending:
    folder, switch = StudyFolder(out), StopSwitch(spec.budget.time)
    with switch.listening(), folder.locked(), terminal:
        if old := folder.read_manifest():
            check_same_space(old, spec, out)
        with closing(Pool(spec.device.type, folder.log, switch)) as pool:
            try:
                terminal.status("Starting the trainer")
                setup = set_up(spec, folder, pool.ask, terminal)
                measure_baselines(setup, pool, folder, terminal)
            except Stop:
                return Ending(None, [], [], switch.signal)
            ledger = _search(setup, folder, pool, terminal)
    return Ending(setup.manifest, ledger.records, ledger.finalists, switch.signal)


def _search(setup: Setup, folder: StudyFolder, pool: Pool, terminal: Terminal) -> Ledger:
    spec = setup.spec
    if not folder.database.exists():
        with replacing(folder.database) as partial:  # A kill must not leave half a schema.
            optuna.storages.RDBStorage(sqlite_url(partial)).engine.dispose()
    ledger = Ledger(
        sqlite_url(folder.database), setup.manifest.name, spec, setup.manifest.loss_name
    )
    tracker = Tracker(tracking_uri(spec), spec, setup.manifest, folder)

    def publish() -> None:
        write_tables(folder, ledger.records, ledger.frontier(), ledger.finalists)
        tracker.deliver(ledger.records, ledger.finalists)

    publish()
    terminal.begin_study(spec, ledger.records, pool.switch.deadline)
    try:
        with suppress(Stop):
            run_trials(setup, ledger, pool, terminal, publish)
            train_finalists(setup, ledger, pool, terminal, publish)
    finally:
        pool.close()
        publish()
        tracker.finish(stopped=pool.switch.signal is not None)
    return ledger
