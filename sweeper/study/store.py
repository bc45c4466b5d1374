"""The Optuna study, which is the one durable account of every trial.

The folder's files and MLflow are derived from it, so a run that is killed anywhere can rebuild
them. Each of Optuna's trials holds the whole `Trial` as an attribute.
"""

import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, count

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.exceptions import ExperimentalWarning, StorageInternalError
from optuna.storages import BaseStorage, RDBStorage
from optuna.study import StudyDirection
from optuna.trial import TrialState, create_trial
from sqlalchemy.exc import SQLAlchemyError

from sweeper.core.errors import InputError, SweeperError
from sweeper.core.files import explaining_full_disk, full_disk, replacing, sqlite_url
from sweeper.core.masking import redact_url
from sweeper.core.measures import FORGETTING, HIGHER, LOWER
from sweeper.core.outcomes import Failed, Interrupted
from sweeper.spec.domains import Choice, Domain, searched
from sweeper.study import migrate
from sweeper.study.folder import StudyFolder
from sweeper.study.manifest import Manifest
from sweeper.study.study import Study
from sweeper.study.trial import Trial

_DIRECTIONS = {HIGHER: StudyDirection.MAXIMIZE, LOWER: StudyDirection.MINIMIZE}


class StudyStore:
    """Trials are asked for and told through here. Opening it closes those that a kill left.

    Longer trainings are a second study, so the first one's `best_trials` is the frontier.
    """

    def __init__(self, storage: BaseStorage, name: str, manifest: Manifest) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._storage = storage
        self._manifest = manifest
        self._longer_name = f"{name}: longer trainings"
        self._trials: dict[tuple[int, float], Trial] = {}
        self._snapshot: Study | None = None
        self._lock = threading.Lock()
        self._asked: dict[tuple[int, float], optuna.Trial] = {}
        self._parameters: dict[str, BaseDistribution] = {}  # that Optuna knows, by name
        self.study = self._open(name)
        self._recover(self.study)
        if self._longer_name in optuna.get_all_study_names(storage):
            self._recover(self._open(self._longer_name))
        known = {(trial.number, trial.started) for trial in self._trials.values()}
        for finalist in migrate.finalists_in_database(self.study.user_attrs, manifest):
            if (finalist.number, finalist.started) not in known:
                self.tell(self.ask(finalist))

    def _open(self, name: str) -> optuna.Study:
        objectives = self._manifest.objectives
        directions = [_DIRECTIONS[measure.better] for measure in objectives]
        study = optuna.create_study(
            storage=self._storage, study_name=name, directions=directions, load_if_exists=True
        )
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            study.set_metric_names([measure.name for measure in objectives])
        return study

    @property
    def manifest(self) -> Manifest:
        return self._manifest

    @manifest.setter
    def manifest(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._snapshot = None

    def snapshot(self) -> Study:
        with self._lock:  # The watcher's thread reads it too.
            self._snapshot = self._snapshot or Study(self._manifest, self._trials.values())
            return self._snapshot

    def ask(self, planned: Trial) -> Trial:
        """Optuna gets its searched knobs. A baseline's may lie outside the space."""
        study = self._open(self._longer_name) if planned.is_longer else self.study
        params = {}
        distributions = {}
        for knob, domain in searched(self._manifest.domains).items():
            if domain.holds(planned.point[knob]):
                name = self._parameter(knob, distribution(domain))
                params[name] = planned.point[knob]
                distributions[name] = self._parameters[name]
        running = create_trial(state=TrialState.RUNNING, params=params, distributions=distributions)
        study_id = self._storage.get_study_id_from_name(study.study_name)
        asked = optuna.Trial(study, self._storage.create_new_trial(study_id, running))
        trial = replace(planned, started=planned.started or time.time())
        if planned.is_longer:
            trial = replace(trial, longer=asked.number)
        else:
            trial = replace(trial, number=asked.number)
        self._asked[_key(trial)] = asked
        self._keep(trial)
        return trial

    def tell(self, trial: Trial) -> None:
        self._keep(trial)  # First: with it, the next run can finish what a kill cuts short below.
        asked = self._asked.pop(_key(trial))
        if isinstance(trial.outcome, Failed | Interrupted):
            asked.study.tell(asked, state=TrialState.FAIL)
            return
        constraints = {"memory": float(trial.state in ("oom", "predicted_oom"))}
        limit = self._manifest.max_forgetting
        if limit is not None and trial.is_longer and trial.is_complete:
            constraints[FORGETTING.name] = (FORGETTING.get(trial.result) or 0) - limit
        for name in constraints.keys() - asked.constraints.keys():
            asked.set_constraint(name, constraints[name])
        if trial.is_complete:
            asked.study.tell(asked, [each.of(trial.result) for each in self._manifest.objectives])
        else:
            asked.study.tell(asked, state=TrialState.PRUNED)

    def _keep(self, trial: Trial) -> None:
        self._asked[_key(trial)].set_user_attr("trial", trial.to_json())
        with self._lock:
            self._trials[_key(trial)] = trial
            self._snapshot = None

    def _parameter(self, knob: str, own: BaseDistribution) -> str:
        """Optuna refuses other choices under a name that it knows, so they get a numbered one."""
        names = chain([knob], (f"{knob} ({number})" for number in count(2)))
        return next(name for name in names if self._parameters.setdefault(name, own) == own)

    def _recover(self, study: optuna.Study) -> None:
        """The folder's lock admits one run, so whatever ran an unfinished trial is dead."""
        study_id = self._storage.get_study_id_from_name(study.study_name)
        for stored in study.get_trials(deepcopy=False):
            number = stored.number
            self._parameters |= stored.distributions
            trial = migrate.trial_in_database(
                number, stored.user_attrs, stored.params, self._manifest
            )
            if trial:
                self._trials[_key(trial)] = trial
            if trial and not stored.state.is_finished():
                trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
                self._asked[_key(trial)] = optuna.Trial(study, trial_id)
                self.tell(trial)
            elif not stored.state.is_finished():
                study.tell(number, state=TrialState.FAIL)


def _key(trial: Trial) -> tuple[int, float]:
    return trial.number, trial.started


def distribution(domain: Domain) -> BaseDistribution:
    if isinstance(domain, Choice):
        return CategoricalDistribution(domain.values)
    if domain.whole:
        return IntDistribution(int(domain.reach.low), int(domain.reach.high), log=domain.log)
    return FloatDistribution(domain.reach.low, domain.reach.high, log=domain.log)


def open_storage(server: str | None, folder: StudyFolder) -> RDBStorage:
    if not server:
        if not folder.database.exists():
            with replacing(folder.database) as partial:  # A kill must not leave half a schema.
                _connect(sqlite_url(partial)).engine.dispose()
        return _connect(sqlite_url(folder.database))
    scheme, _, rest = server.partition("://")
    # SQLAlchemy would end a password at its first @, and quote the rest of it as the host's name.
    rest = rest.replace("@", "%40", max(0, rest.partition("/")[0].count("@") - 1))
    url = f"{scheme if '+' in scheme else 'postgresql+psycopg'}://{rest}"
    try:
        # A connection may be dropped while it idles through a long trial.
        return _connect(url, pool_pre_ping=True, connect_args={"connect_timeout": 5})
    except ImportError:
        raise InputError("storage needs a driver. Install sweeper's `postgres` extra.") from None
    except (SQLAlchemyError, ValueError) as error:
        raise InputError(f"storage: cannot open {redact_url(server)}: {_cause(error)}") from None


def _connect(url: str, **engine: object) -> RDBStorage:
    return RDBStorage(url.replace("{", "{{").replace("}", "}}"), engine)  # Optuna formats its URL.


@contextmanager
def explained_faults(folder: StudyFolder) -> Iterator[None]:
    advice = "Finished trials are safe, and the same command goes on with the study."
    try:
        with explaining_full_disk(folder.path, advice):
            yield
    except (StorageInternalError, SQLAlchemyError) as error:
        cause = _cause(error)
        is_full = "disk is full" in cause or "disk I/O error" in cause
        raise SweeperError(
            full_disk(folder.path, advice)
            if is_full
            else f"The study's database failed: {cause}. {advice}"
        ) from None


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).split("\n")[0]
