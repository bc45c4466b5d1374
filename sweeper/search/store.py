"""The Optuna study, which is the one durable account of every trial.

The tables and MLflow are derived from it, so a run that is killed anywhere can rebuild them.
"""

import time
from collections.abc import Mapping
from dataclasses import asdict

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
from sweeper.core.measures import HIGHER, LOWER
from sweeper.core.outcomes import Completed, Failed, Interrupted, OutOfMemory, PredictedOutOfMemory
from sweeper.results.manifest import Manifest
from sweeper.results.study import Study
from sweeper.results.trial import Trial
from sweeper.spec.domains import Choice, Domain, ends, searched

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
        self._fixed = {knob: ends(domain)[0] for knob, domain in domains.items()}
        self._storage = optuna.storages.get_storage(storage)
        directions = [_DIRECTIONS[each.better] for each in manifest.objectives]
        self.study = optuna.create_study(
            storage=self._storage, study_name=name, directions=directions, load_if_exists=True
        )
        self._id = self._storage.get_study_id_from_name(name)
        self.trials: list[Trial] = []  # in the order that they finished
        self.params: dict[int, Point] = {}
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
        return {**self._fixed, **self.params[trial.number]}

    def add_finalist(self, trial: Trial) -> None:
        self.finalists = [other for other in self.finalists if other.key != trial.key] + [trial]
        self.study.set_user_attr("finalists", [finalist.to_json() for finalist in self.finalists])

    def begin(self, point: Point, config: TrialConfig) -> int:
        """Store a running trial, whole or not at all, and return its number."""
        template = optuna.trial.create_trial(
            state=TrialState.RUNNING,
            params={name: point[name] for name in self.distributions},
            distributions=self.distributions,
            user_attrs={"config": asdict(config)},
        )
        running = optuna.Trial(self.study, self._storage.create_new_trial(self._id, template))
        self._running[running.number], self.params[running.number] = running, template.params
        return running.number

    def finish(self, trial: Trial) -> None:
        running, outcome = self._running.pop(trial.number), trial.outcome
        # Stored first: with it, the next run can finish what a kill cuts short below.
        running.set_user_attr("record", trial.to_json())
        if isinstance(outcome, Failed | Interrupted):
            self.study.tell(running, state=TrialState.FAIL)
        else:
            if "memory" not in running.constraints:
                violated = isinstance(outcome, OutOfMemory | PredictedOutOfMemory)
                running.set_constraint("memory", float(violated))
            if isinstance(outcome, Completed):
                self.study.tell(running, [each.of(outcome) for each in self.manifest.objectives])
            else:
                self.study.tell(running, state=TrialState.PRUNED)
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
            )
        self.params[trial.number] = stored.params
        if stored.state.is_finished():
            self.trials.append(trial)
        else:  # The folder's lock admits one run, so whatever ran this trial is dead.
            trial_id = self._storage.get_trial_id_from_study_id_trial_number(self._id, trial.number)
            self._running[trial.number] = optuna.Trial(self.study, trial_id)
            self.finish(trial)


def distribution(domain: Domain) -> BaseDistribution:
    if isinstance(domain, Choice):
        return CategoricalDistribution(domain.values)
    if domain.whole:
        return IntDistribution(int(domain.low), int(domain.high), log=domain.log)
    return FloatDistribution(domain.low, domain.high, log=domain.log)
