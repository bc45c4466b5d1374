"""The Optuna study, which is the one durable account of every trial.

The tables and MLflow are derived from it, so a run that is killed anywhere can rebuild them.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import chain, count

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from sweeper.core.files import Json
from sweeper.core.knob import Point
from sweeper.core.knobs import WHEN_ABSENT, TrialConfig
from sweeper.core.measures import HIGHER, LOWER, Measure
from sweeper.core.outcomes import (
    Completed,
    Failed,
    Interrupted,
    Outcome,
    OutOfMemory,
    PredictedOutOfMemory,
)
from sweeper.spec.domains import STANDING_IN, Choice, Domain, ends, searched
from sweeper.study.manifest import Manifest
from sweeper.study.study import Study
from sweeper.study.trial import Trial

_DIRECTIONS = {HIGHER: StudyDirection.MAXIMIZE, LOWER: StudyDirection.MINIMIZE}


class StudyStore:
    """Trials begin and finish through here. Opening it closes any that a kill left running."""

    def __init__(
        self,
        storage: str | BaseStorage,
        name: str,
        domains: Mapping[str, Domain],
        manifest: Manifest,
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.manifest = manifest
        self.distributions = {
            knob: distribution(domain) for knob, domain in searched(domains).items()
        }
        self._domains = domains
        self._storage = optuna.storages.get_storage(storage)
        directions = [_DIRECTIONS[each.better] for each in manifest.objectives]
        self.study = optuna.create_study(
            storage=self._storage, study_name=name, directions=directions, load_if_exists=True
        )
        self._id = self._storage.get_study_id_from_name(name)
        self.trials: list[Trial] = []  # in the order that they finished
        self.points: dict[int, Point] = {}  # as the space wrote them when each trial began
        self._stored_as: dict[str, BaseDistribution] = {}  # by the name of Optuna's parameter
        self._running: dict[int, optuna.Trial] = {}
        for stored in self.study.get_trials(deepcopy=False):
            self._recover(stored)
        self.finalists = list(map(Trial.from_json, self.study.user_attrs.get("finalists", [])))

    @property
    def used(self) -> int:
        """Trials of the budget."""
        return sum(trial.uses_budget for trial in self.trials)

    def snapshot(self) -> Study:
        trials = sorted(self.trials, key=lambda trial: trial.number)
        return Study(self.manifest, trials, list(self.finalists))

    def point(self, trial: Trial) -> Json:
        """The trial's knobs as the space writes them."""
        return dict(self.points[trial.number])

    def add_finalist(self, trial: Trial) -> None:
        self.finalists = [other for other in self.finalists if other.key != trial.key] + [trial]
        self.study.set_user_attr("finalists", [finalist.to_json() for finalist in self.finalists])

    def begin(self, point: Point, config: TrialConfig) -> int:
        """Store a running trial, whole or not at all, and return its number."""
        names = {
            self._parameter(name): name
            for name in self.distributions
            if self._domains[name].holds(point[name])  # A baseline may lie outside.
        }
        template = optuna.trial.create_trial(
            state=TrialState.RUNNING,
            params={stored: point[name] for stored, name in names.items()},
            distributions={stored: self.distributions[name] for stored, name in names.items()},
            user_attrs={"config": asdict(config), "point": dict(point)},
        )
        self._stored_as |= template.distributions
        running = optuna.Trial(self.study, self._storage.create_new_trial(self._id, template))
        self._running[running.number], self.points[running.number] = (
            running,
            vars(config) | dict(point),
        )
        return running.number

    def _parameter(self, knob: str) -> str:
        """Optuna refuses other choices under a name that it knows, so they get a numbered one."""
        own = self.distributions[knob]
        names = chain([knob], (f"{knob} ({number})" for number in count(2)))
        return next(name for name in names if self._stored_as.get(name, own) == own)

    def finish(self, trial: Trial) -> None:
        running, outcome = self._running.pop(trial.number), trial.outcome
        # Stored first: with it, the next run can finish what a kill cuts short below.
        running.set_user_attr("record", trial.to_json())
        tell(self.study, running, outcome, self.manifest.objectives)
        self.trials.append(trial)

    def _recover(self, stored: FrozenTrial) -> None:
        if "record" in stored.user_attrs:
            trial = Trial.from_json(stored.user_attrs["record"])
        else:
            started = stored.datetime_start.timestamp() if stored.datetime_start else time.time()
            trial = Trial(
                stored.number,
                TrialConfig(**WHEN_ABSENT | stored.user_attrs["config"]),
                Interrupted(),
                started,
                share_of_goal=self.manifest.trial_share,
            )
        self._stored_as |= stored.distributions
        # Format 1 kept only the searched knobs. A word such as `auto` is taken to have stayed.
        words = {k: ends(d)[0] for k, d in self._domains.items() if ends(d) in STANDING_IN}
        point = stored.user_attrs.get("point") or words | stored.params
        self.points[trial.number] = vars(trial.config) | point
        if stored.state.is_finished():
            self.trials.append(trial)
        else:  # The folder's lock admits one run, so whatever ran this trial is dead.
            trial_id = self._storage.get_trial_id_from_study_id_trial_number(self._id, trial.number)
            self._running[trial.number] = optuna.Trial(self.study, trial_id)
            self.finish(trial)


def tell(
    study: optuna.Study, trial: optuna.Trial, outcome: Outcome, objectives: Sequence[Measure]
) -> None:
    """Running out of memory is a violated constraint, from which TPE learns."""
    if isinstance(outcome, Failed | Interrupted):
        study.tell(trial, state=TrialState.FAIL)
        return
    if "memory" not in trial.constraints:
        trial.set_constraint(
            "memory", float(isinstance(outcome, OutOfMemory | PredictedOutOfMemory))
        )
    if isinstance(outcome, Completed):
        study.tell(trial, [each.of(outcome) for each in objectives])
    else:
        study.tell(trial, state=TrialState.PRUNED)


def distribution(domain: Domain) -> BaseDistribution:
    if isinstance(domain, Choice):
        return CategoricalDistribution(domain.values)
    if domain.whole:
        return IntDistribution(int(domain.low), int(domain.high), log=domain.log)
    return FloatDistribution(domain.low, domain.high, log=domain.log)
