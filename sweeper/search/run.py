"""A whole run: set up, search, and publish the results."""

import shutil
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from sweeper.core.errors import InputError, NoResultError, SweeperError
from sweeper.core.masking import redact_url
from sweeper.core.sharing import setting
from sweeper.core.stopping import Stop, StopSwitch
from sweeper.reporting.report.page import write_report
from sweeper.reporting.summary import why_no_result
from sweeper.reporting.terminal import Terminal
from sweeper.search.finalists import train_finalists
from sweeper.search.identity import as_it_began, check_same_space
from sweeper.search.loop import RepeatedFailure, TrialLoop
from sweeper.search.setup import outside_the_space, set_up
from sweeper.search.storage import explained_faults, open_storage
from sweeper.search.store import StudyStore
from sweeper.search.untrained import score_untrained
from sweeper.search.warm_start import WarmStart
from sweeper.search.watcher import Watcher
from sweeper.spec.schema import Spec
from sweeper.study.folder import StudyFolder
from sweeper.study.manifest import Manifest
from sweeper.study.pick import Pick
from sweeper.study.status import State
from sweeper.study.study import Study
from sweeper.study.tables import read_trials, write_tables
from sweeper.tracking.background import BackgroundLogger
from sweeper.tracking.client import connect
from sweeper.tracking.location import tracking_uri
from sweeper.tracking.study_runs import StudyRuns
from sweeper.workers.pool import WorkerPool

_MLFLOW_FAILED = "MLflow is unreachable, and the study goes on without it"


@dataclass
class RunEnd:
    """How a run ended, and what it leaves."""

    study: Study | None = None  # None if it stopped before the study began
    signal: int | None = None
    failure: str | None = None

    def raise_failure(self) -> None:
        has_result = bool(self.study and self.study.complete)
        if self.failure:
            raise (SweeperError if has_result else NoResultError)(self.failure)
        if not has_result:
            raise NoResultError(why_no_result(self.study))


def run_study(
    spec: Spec,
    folder: StudyFolder,
    switch: StopSwitch,
    terminal: Terminal,
    watcher: Watcher,
    warm_start: WarmStart,
) -> RunEnd:
    """The caller holds the folder's lock."""
    failure, state = None, cast(State, "failed")
    with explained_faults(folder), closing(WorkerPool(folder.log, switch)) as pool:
        run = _Run(spec, folder, pool, terminal)
        try:
            watcher.on_beat = run.publish_live
            run.search(warm_start)
            state = "finished"
        except Stop:
            state = "stopped" if switch.signal else "out of time"
            if not switch.signal:
                text = "The time is up. The same command goes on from here."
                if spec.search.finalists:
                    text += " Finalists are trained once every trial is done."
                terminal.say(text)
        except RepeatedFailure as cause:
            failure = f"{cause}\nThe study is stopped. See {folder.log}"
        finally:
            pool.close()
            watcher.on_beat = lambda: None
            study = run.finish(state)
            watcher.status.state = state
    return RunEnd(study, switch.signal, failure)


class _Run:
    """An existing study is opened first, so its results are shown however early the run stops."""

    def __init__(
        self, spec: Spec, folder: StudyFolder, pool: WorkerPool, terminal: Terminal
    ) -> None:
        self._folder, self._pool, self._terminal = folder, pool, terminal
        if manifest := folder.read_manifest():
            spec = as_it_began(spec, manifest)
            check_same_space(manifest, spec, folder.path)
        self._spec, self._uri = spec, tracking_uri(spec.tracking.uri)
        self._storage = open_storage(spec.storage, folder)
        self._store = self._open_store(manifest) if manifest else None
        self._published: Study | None = None
        self._runs = StudyRuns(self._uri, folder)
        self._logger = BackgroundLogger(terminal.warn, _MLFLOW_FAILED)
        self._logger.send(partial(connect, self._uri))  # The worker's own start hides its seconds.

    def search(self, warm_start: WarmStart) -> None:
        spec, pool, terminal = self._spec, self._pool, self._terminal
        setup = set_up(spec, self._folder, pool, terminal, warm_start)
        setup.manifest.tracking = self._tracking()
        if self._store:
            setup.manifest.outside = outside_the_space(self._store.trials, setup)
        score_untrained(setup, pool, self._folder, terminal)
        store = self._store = self._store or self._open_store(setup.manifest)
        store.manifest = setup.manifest
        self._publish(seconds=60)
        # A cluster's nodes may not share this disk.
        keep_in = None if spec.cluster.ray else self._folder.kept_training
        TrialLoop(setup, store, pool, terminal, self._publish, keep_in).run()
        train_finalists(setup, store, pool, terminal, self._publish)

    def finish(self, state: State) -> Study | None:
        switch, study = self._pool.switch, self._store.snapshot() if self._store else None
        if study:
            write_tables(self._folder, study)
            self._forget_beaten(study, state)
            write_report(self._folder, state, with_picture=not switch.signal)  # A stop is quick.
            self._logger.send(
                partial(self._runs.deliver, study, "KILLED" if switch.signal else "FINISHED")
            )
            if not self._logger.close(switch):
                path = self._folder.path
                self._terminal.warn(
                    f"MLflow lacks some runs. The next run on {path} delivers them."
                )
        return study

    def _forget_beaten(self, study: Study, state: State) -> None:
        """Only the pick's weights are worth their room, and those of a training that may go on."""
        ended = {trial.number for trial in study.trainings if trial.share_of_goal == 1}
        with suppress(NoResultError):
            picked = setting(Pick().of(study).config) if study.manifest.goal else None
            for trial in study.trials:
                if setting(trial.config) != picked and (
                    trial.number in ended or state == "finished"
                ):
                    shutil.rmtree(self._folder.kept_training(trial.number), ignore_errors=True)

    def _tracking(self) -> dict[str, str]:
        return {"uri": redact_url(self._uri), "experiment": self._spec.experiment}

    def _open_store(self, manifest: Manifest) -> StudyStore:
        # A shared database holds many studies, some of one name.
        name = f"{manifest.name}-{manifest.id[:8]}" if self._spec.storage else manifest.name
        manifest = replace(manifest, tracking=self._tracking())
        store = StudyStore(self._storage, name, self._spec.domains, manifest)
        if len(read_trials(self._folder.trials, {})) > len(store.trials):
            raise InputError(
                f"{self._folder.path} lists trials that Optuna's database lacks. Restore its "
                "optuna.db or the `storage` that the study began with, or start afresh with "
                "another --out."
            )
        return store

    def publish_live(self) -> None:
        """From the watcher's thread."""
        if self._published and self._terminal.running:
            self._logger.send(self._deliver_live)

    def _deliver_live(self) -> None:
        """It looks at the study when it runs, so it can take the place of any earlier delivery."""
        assert self._published
        self._runs.deliver(self._published, running=self._terminal.running)

    def _publish(self, seconds: float = 5) -> None:
        assert self._store
        write_tables(self._folder, study := self._store.snapshot())
        self._published = study
        self._logger.send(partial(self._runs.deliver, study))
        self._logger.wait(self._pool.switch, seconds)
