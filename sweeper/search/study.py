"""A whole run: set up, search, and publish the results."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from optuna.storages import RDBStorage

from sweeper.errors import InputError, NoResultError, SweeperError
from sweeper.folder import Manifest, StudyFolder
from sweeper.knobs import TrialConfig
from sweeper.masking import redact_url
from sweeper.record import Record
from sweeper.reporting.report.page import write_report
from sweeper.reporting.stored import read_trials
from sweeper.reporting.summary import why_no_result
from sweeper.reporting.tables import write_tables
from sweeper.reporting.terminal import Terminal
from sweeper.search.baseline import measure_baselines
from sweeper.search.finalists import train_finalists
from sweeper.search.identity import check_same_space
from sweeper.search.ledger import Ledger
from sweeper.search.loop import RepeatedFailure, TrialLoop
from sweeper.search.setup import set_up
from sweeper.search.storage import explained_faults, open_storage
from sweeper.spec.schema import Spec
from sweeper.tracking.courier import Courier
from sweeper.tracking.location import tracking_uri
from sweeper.workers.pool import Pool
from sweeper.workers.stopping import Stop, StopSwitch


@dataclass
class Ending:
    manifest: Manifest | None = None  # None if the run stopped before the study began
    records: list[Record] = field(default_factory=list)
    finalists: list[Record] = field(default_factory=list)
    signal: int | None = None
    failure: str | None = None

    @property
    def completed(self) -> bool:
        return any(record.state == "complete" for record in self.records)

    def raise_failure(self, spec: Spec) -> None:
        if self.failure:
            raise (SweeperError if self.completed else NoResultError)(self.failure)
        if not self.completed:
            raise NoResultError(why_no_result(spec, self.manifest, self.records))


def run_study(
    spec: Spec,
    folder: StudyFolder,
    switch: StopSwitch,
    terminal: Terminal,
    warm_start: Sequence[TrialConfig] = (),
) -> Ending:
    """The caller holds the folder's lock."""
    with explained_faults(folder), closing(Pool(folder.log, switch)) as pool:
        run = _Run(spec, folder, pool, terminal)
        try:
            run.search(warm_start)
        except Stop:
            if not switch.signal:
                waiting = " Finalists are trained once every trial is done." * bool(
                    spec.search.finalists
                )
                terminal.say(f"The time is up. The same command goes on from here.{waiting}")
        except RepeatedFailure as failure:
            run.ending.failure = f"{failure}\nThe study is stopped. See {folder.log}"
        finally:
            pool.close()
            run.finish()
    return run.ending


class _Run:
    def __init__(self, spec: Spec, folder: StudyFolder, pool: Pool, terminal: Terminal) -> None:
        self._spec, self._folder, self._pool, self._terminal = spec, folder, pool, terminal
        self.ending = Ending(folder.read_manifest())
        if self.ending.manifest:
            if self.ending.manifest.split == "text":
                spec = self._spec = spec.split_by_text()
            check_same_space(self.ending.manifest, spec, folder.path)
        self._storage: RDBStorage = open_storage(spec, folder)
        self._ledger = self._open_ledger(self.ending.manifest) if self.ending.manifest else None
        self._courier = Courier(spec, folder, terminal.warn)

    def search(self, warm_start: Sequence[TrialConfig]) -> None:
        spec, pool, terminal = self._spec, self._pool, self._terminal
        setup = set_up(spec, self._folder, pool, terminal, warm_start)
        setup.manifest.tracking = {
            "uri": redact_url(tracking_uri(spec)),
            "experiment": spec.experiment,
        }
        measure_baselines(setup, pool, self._folder, terminal)
        self.ending.manifest = setup.manifest
        ledger = self._ledger = self._ledger or self._open_ledger(setup.manifest)
        self._publish(seconds=60)  # On a CPU, MLflow's start would slow the first trial.
        terminal.begin_study(spec, ledger.records, pool.switch.deadline)
        TrialLoop(setup, ledger, pool, terminal, self._publish).run()
        train_finalists(setup, ledger, pool, terminal, self._publish)

    def finish(self) -> None:
        switch = self._pool.switch
        if self._ledger:
            self.ending.records, self.ending.finalists = (
                self._ledger.records,
                self._ledger.finalists,
            )
            self._publish(seconds=0)
            write_report(self._folder, with_picture=not switch.signal)  # A stop must be quick.
            self._courier.close("KILLED" if switch.signal else "FINISHED", switch)
        self.ending.signal = switch.signal

    def _open_ledger(self, manifest: Manifest) -> Ledger:
        # A shared database holds many studies, some of one name.
        name = f"{manifest.name}-{manifest.id[:8]}" if self._spec.storage else manifest.name
        ledger = Ledger(self._storage, name, self._spec, manifest.loss_name)
        if len(read_trials(self._folder.trials)) > len(ledger.records):
            raise InputError(_lost_trials(self._folder.path))
        return ledger

    def _publish(self, seconds: float = 5) -> None:
        ledger, manifest = self._ledger, self.ending.manifest
        assert ledger and manifest
        write_tables(self._folder, ledger.records, ledger.frontier(), ledger.finalists)
        self._courier.send(manifest, ledger.records, ledger.finalists)
        self._courier.wait(seconds, self._pool.switch)


def _lost_trials(path: Path) -> str:
    return (
        f"{path} lists trials that Optuna's database lacks. Restore its optuna.db or the `storage` "
        "that the study began with, or start afresh with another --out."
    )
