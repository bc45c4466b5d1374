"""The Optuna study, which is the one durable account of every trial.

The folder's files and MLflow are derived from it, so a run that is killed anywhere can rebuild
them. Each of Optuna's trials holds the whole `Trial` as an attribute.
"""

import errno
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
from optuna.trial import TrialState
from sqlalchemy.exc import SQLAlchemyError

from sweeper.core.errors import InputError, SweeperError
from sweeper.core.files import replacing, sqlite_url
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
    """Trials are asked for and told through here. Opening it closes those that a kill left."""

    def __init__(self, storage: BaseStorage, name: str, manifest: Manifest) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        directions = [_DIRECTIONS[measure.better] for measure in manifest.objectives]
        self.manifest = manifest
        self.study = optuna.create_study(
            storage=storage, study_name=name, directions=directions, load_if_exists=True
        )
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            self.study.set_metric_names([measure.name for measure in manifest.objectives])
        self._trials: dict[int, Trial] = {}
        self._asked: dict[int, optuna.Trial] = {}
        self._parameters: dict[str, BaseDistribution] = {}  # that Optuna knows, by name
        self._recover(storage)

    def snapshot(self) -> Study:
        return Study(self.manifest, list(self._trials.values()))

    def ask(self, planned: Trial) -> Trial:
        """The study's sampler has planned the trial, and gives Optuna its searched knobs."""
        domains = searched(self.manifest.domains)
        # A baseline may lie outside the space.
        inside = (name for name, domain in domains.items() if domain.holds(planned.point[name]))
        asked = self.study.ask(dict(self._parameter(name, domains[name]) for name in inside))
        trial = replace(planned, number=asked.number, started=time.time())
        self._asked[trial.number] = asked
        self._keep(trial)
        return trial

    def tell(self, trial: Trial) -> None:
        self._keep(trial)  # First: with it, the next run can finish what a kill cuts short below.
        asked = self._asked.pop(trial.number)
        if isinstance(trial.outcome, Failed | Interrupted):
            self.study.tell(asked, state=TrialState.FAIL)
            return
        if "memory" not in asked.constraints:
            asked.set_constraint("memory", float(trial.state in ("oom", "predicted_oom")))
        limit = self.manifest.max_forgetting
        if limit is not None and FORGETTING.name not in asked.constraints:
            forgetting = FORGETTING.get(trial.result) if trial.is_complete else None
            asked.set_constraint(FORGETTING.name, (forgetting or 0) - limit)
        if trial.is_complete:
            self.study.tell(asked, [each.of(trial.result) for each in self.manifest.objectives])
        else:
            self.study.tell(asked, state=TrialState.PRUNED)

    def _keep(self, trial: Trial) -> None:
        self._asked[trial.number].set_user_attr("trial", trial.to_json())
        self._trials[trial.number] = trial

    def _parameter(self, knob: str, domain: Domain) -> tuple[str, BaseDistribution]:
        """Optuna refuses other choices under a name that it knows, so they get a numbered one."""
        own: BaseDistribution
        if isinstance(domain, Choice):
            own = CategoricalDistribution(domain.values)
        elif domain.whole:
            own = IntDistribution(int(domain.reach.low), int(domain.reach.high), log=domain.log)
        else:
            own = FloatDistribution(domain.reach.low, domain.reach.high, log=domain.log)
        names = chain([knob], (f"{knob} ({number})" for number in count(2)))
        return next(name for name in names if self._parameters.setdefault(name, own) == own), own

    def _recover(self, storage: BaseStorage) -> None:
        """The folder's lock admits one run, so whatever ran an unfinished trial is dead."""
        study_id = storage.get_study_id_from_name(self.study.study_name)
        for stored in self.study.get_trials(deepcopy=False):
            number = stored.number
            self._parameters |= stored.distributions
            trial = migrate.trial_in_database(
                number, stored.user_attrs, stored.params, self.manifest
            )
            if trial:
                self._trials[number] = trial
            if trial and not stored.state.is_finished():
                trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, number)
                self._asked[number] = optuna.Trial(self.study, trial_id)
                self.tell(trial)
            elif not stored.state.is_finished():
                self.study.tell(number, state=TrialState.FAIL)
        known = {(trial.parent, trial.started) for trial in self._trials.values()}
        for finalist in migrate.finalists_in_database(self.study.user_attrs, self.manifest):
            if (finalist.parent, finalist.started) not in known:
                asked = self.study.ask()
                self._asked[asked.number] = asked
                self.tell(replace(finalist, number=asked.number))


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
    full = f"The disk that holds {folder.path} is full. Free some space. {advice}"
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise SweeperError(full) from None
    except (StorageInternalError, SQLAlchemyError) as error:
        cause = _cause(error)
        is_full = "disk is full" in cause or "disk I/O error" in cause
        raise SweeperError(
            full if is_full else f"The study's database failed: {cause}. {advice}"
        ) from None


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).split("\n")[0]
