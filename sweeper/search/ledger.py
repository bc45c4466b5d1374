"""The Optuna study, which is the one durable account of every trial.

The tables and MLflow are derived from it, so a run that is killed anywhere can rebuild them.
"""

import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from sweeper.frontier import frontier, objectives
from sweeper.knobs import TrialConfig
from sweeper.record import Record
from sweeper.spec.domains import Choice, Domain, ends
from sweeper.spec.schema import Spec
from sweeper.trial import Completed, Failed, Interrupted, OutOfMemory, PredictedOutOfMemory


class Ledger:
    def __init__(self, storage: str | BaseStorage, name: str, spec: Spec, loss_name: str) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.distributions = {name: _distribution(domain) for name, domain in spec.searched.items()}
        self._fixed = {name: ends(domain)[0] for name, domain in spec.domains.items()}
        self.loss_name = loss_name
        self._storage = optuna.storages.get_storage(storage)
        self.study = optuna.create_study(
            storage=self._storage,
            study_name=name,
            directions=["maximize", "minimize", "minimize"],
            load_if_exists=True,
        )
        self._id = self._storage.get_study_id_from_name(name)
        self.records: list[Record] = []
        self.params: dict[int, dict[str, Any]] = {}
        self._open: dict[int, optuna.Trial] = {}
        for trial in self.study.get_trials(deepcopy=False):
            self._recover(trial)
        self.finalists = [Record.from_json(it) for it in self.study.user_attrs.get("finalists", [])]

    @property
    def used(self) -> int:
        """Trials of the budget."""
        return sum(record.uses_budget for record in self.records)

    def frontier(self) -> set[int]:
        return frontier(self.records, self.loss_name)

    def point(self, record: Record) -> dict[str, Any]:
        """The trial's knobs as the space writes them."""
        return self._fixed | self.params[record.number]

    def add_finalist(self, record: Record) -> None:
        self.finalists = [*(it for it in self.finalists if it.number != record.number), record]
        self.study.set_user_attr("finalists", [it.to_json() for it in self.finalists])

    def begin(self, point: Mapping[str, Any], config: TrialConfig) -> int:
        """Store a running trial, whole or not at all, and return its number."""
        template = optuna.trial.create_trial(
            state=TrialState.RUNNING,
            params={name: point[name] for name in self.distributions},
            distributions=self.distributions,
            user_attrs={"config": asdict(config)},
        )
        trial = optuna.Trial(self.study, self._storage.create_new_trial(self._id, template))
        self._open[trial.number], self.params[trial.number] = trial, template.params
        return trial.number

    def finish(self, record: Record) -> None:
        trial, outcome = self._open.pop(record.number), record.outcome
        # Stored first: with it, the next run can finish what a kill cuts short below.
        trial.set_user_attr("record", record.to_json())
        if isinstance(outcome, Failed | Interrupted):
            self.study.tell(trial, state=TrialState.FAIL)
        else:
            if "memory" not in trial.constraints:
                violated = isinstance(outcome, OutOfMemory | PredictedOutOfMemory)
                trial.set_constraint("memory", float(violated))
            if isinstance(outcome, Completed):
                self.study.tell(trial, objectives(outcome, self.loss_name))
            else:
                self.study.tell(trial, state=TrialState.PRUNED)
        self.records.append(record)

    def _recover(self, trial: FrozenTrial) -> None:
        if "record" in trial.user_attrs:
            record = Record.from_json(trial.user_attrs["record"])
        else:
            started = trial.datetime_start.timestamp() if trial.datetime_start else time.time()
            config = TrialConfig(**trial.user_attrs["config"])
            record = Record(trial.number, config, Interrupted(), started, seconds=0)
        self.params[trial.number] = trial.params
        if trial.state.is_finished():
            self.records.append(record)
        else:  # The folder's lock admits one run, so whatever ran this trial is dead.
            trial_id = self._storage.get_trial_id_from_study_id_trial_number(self._id, trial.number)
            self._open[trial.number] = optuna.Trial(self.study, trial_id)
            self.finish(record)


def _distribution(domain: Domain) -> BaseDistribution:
    if isinstance(domain, Choice):
        return CategoricalDistribution(domain.values)
    if domain.whole:
        return IntDistribution(int(domain.low), int(domain.high), log=domain.log)
    return FloatDistribution(domain.low, domain.high, log=domain.log)
