"""A study with a goal: turn each choice of settings into the fastest training that fits."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product

from sweeper.core.errors import NoResultError
from sweeper.core.knob import Point
from sweeper.core.knobs import TrialConfig
from sweeper.core.sharing import EXECUTION, cost_key, family, setting, shares_loss
from sweeper.search.goal.choosing import Chooser, Training
from sweeper.search.measured import Measured
from sweeper.search.order import TrialOrder
from sweeper.search.planner import Planner, PredictPeak, Proposal
from sweeper.search.setup import Setup
from sweeper.search.store import StudyStore
from sweeper.spec.domains import landmarks
from sweeper.study.pick import Pick
from sweeper.study.recommendation import has_room, is_in_time
from sweeper.study.study import Study
from sweeper.study.trial import Trial

_PROBES = 6  # trials that only measure speed and memory, for the frontier and the fastest settings
_FIRST_PART = 0.15  # of the budget at most, for another study's best
_MOST_UNFIT = 200  # settings in a row that cannot run, after which the search gives up


class GoalPlanner:
    """The `Chooser` decides what is trained, and the `Planner` what fits."""

    def __init__(self, setup: Setup, store: StudyStore, planner: Planner) -> None:
        self._setup, self._store, self._planner = setup, store, planner
        budget, sampler = setup.budget.full_trainings, setup.search.sampler
        self._chooser = Chooser(budget, sampler, setup.seed, self._on_any_execution)
        self._share = setup.manifest.trial_share or 1
        self._warm_start = setup.warm_start.for_a_goal()
        self._earlier_finalists = list(store.finalists)  # One that failed gets another try.
        self._unfit: dict[object, Training] = {}

    def propose(self, busy: Collection[Proposal], predict: PredictPeak) -> Proposal | None:
        configs = [each.job.config for each in busy]

        def trial_from(points: Iterator[Point] | list[Point]) -> Proposal | None:
            found = self._planner.first_runnable(points, configs, predict)
            return found and replace(found, share=self._share)

        spent = self._store.snapshot().work_done + self._share * len(busy)
        first = self._setup.first
        if spent >= _FIRST_PART * self._chooser.budget:
            first = first[:1] if self._setup.manifest.baseline else []  # That always runs.
        if found := trial_from([*first]):
            return found
        running = [Training(b.point, b.job.config, b.share or 1) for b in busy if not b.job.loss]
        for _ in range(_MOST_UNFIT):
            study, order = self._store.snapshot(), self._order(configs)
            points = {trial.number: self._store.point(trial) for trial in study.trials}
            choice = self._chooser.next(study, points, running, self._closed(study))
            if choice is None:
                break
            if choice.share > self._share:
                # Probes come first, so that the long trainings run on the fastest settings.
                return trial_from(self._probes(study, order)) or self._longer(study, choice)
            if found := trial_from(self._known_bad_last(order.fastest_first(choice.point))):
                return found
            if busy:  # What they find may yet let it through.
                return None
            self._unfit[setting(choice.config)] = choice
        if busy:
            return None
        study, order = self._store.snapshot(), self._order(configs)
        return trial_from(self._probes(study, order)) or trial_from(self._closing(study, order))

    def _resolve(self, point: Point) -> TrialConfig | None:
        config = self._setup.rules.resolve(point)
        return None if self._warm_start.found_bad(config) else config

    def _on_any_execution(self, point: Point) -> TrialConfig | None:
        """A setting is ruled out only if no batch size or kernels can run it."""
        every = product(*(landmarks(self._setup.domains[name]) for name in EXECUTION))
        points = ({**point, **dict(zip(EXECUTION, values, strict=True))} for values in every)
        return next(filter(None, map(self._resolve, points)), None)

    def _known_bad_last(self, points: list[Point]) -> list[Point]:
        return sorted(points, key=lambda point: self._resolve(point) is None)

    def _order(self, busy: Collection[TrialConfig]) -> TrialOrder:
        return TrialOrder(self._store, self._setup.domains, self._setup.rules, busy)

    def _closed(self, study: Study) -> list[Training]:
        """Settings that do not fit, are too slow for the goal, or whose long training broke."""
        in_time = {setting(t.config) for t in study.complete if is_in_time(study, t)}
        has_probed = self._probes_made(study) > 0 or not self._searches_execution()
        slow = [t for t in study.complete if has_probed and setting(t.config) not in in_time]
        recent = [t for t in study.finalists if t not in self._earlier_finalists]
        broken = [t for t in recent if t.state == "failed"]
        broken += [t for t in study.finalists if t.state == "oom"]
        closed = [Training(self._store.point(t), t.config, 0) for t in (*slow, *broken)]
        return [*self._unfit.values(), *closed]

    def _searches_execution(self) -> bool:
        return any(name in self._store.distributions for name in EXECUTION)

    def _probes_made(self, study: Study) -> int:
        return sum(not trial.has_trained for trial in Measured(study.trials).costs.values())

    def _probes(self, study: Study, order: TrialOrder) -> Iterator[Point]:
        if self._probes_made(study) < _PROBES:
            yield from filter(self._resolve, order.probes())

    def _closing(self, study: Study, order: TrialOrder) -> Iterator[Point]:
        """Trials that train nothing: the pick on its other settings, and the frontier's gaps."""
        try:
            pick = Pick().of(study)
        except NoResultError:
            return
        if shares_loss(pick.config):
            point, measured = self._store.point(pick), Measured(study.trials).costs.values()
            for probed in measured:
                if family(probed.config) == family(pick.config):
                    yield point | {name: self._store.point(probed)[name] for name in EXECUTION}
            if not any(has_room(study, t) for t in self._alike(study, pick.config)):
                yield from order.fastest_first(point)
        yield from (point for point, _ in order.free_trials())

    def _alike(self, study: Study, config: TrialConfig) -> list[Trial]:
        return [trial for trial in study.complete if setting(trial.config) == setting(config)]

    def _longer(self, study: Study, choice: Training) -> Proposal:
        """On the fastest measured settings of its family, with room to spare if any has."""
        own = self._alike(study, choice.config)[0]
        kin = [t for t in study.complete if self._stands_for(t, own)]
        fastest = max(kin, key=lambda t: (has_room(study, t), t.result.tokens_per_second))
        config = replace(own.config, **{name: getattr(fastest.config, name) for name in EXECUTION})
        job = replace(self._setup.job(config), cost=fastest.result.cost(fastest.number))
        point, predicted = self._store.point(own), fastest.predicted_peak_memory_bytes
        return Proposal(point, job, predicted, choice.share, longer_than=own)

    def _stands_for(self, trial: Trial, own: Trial) -> bool:
        """On its batch and kernels, `own` would have its speed and memory, and the same loss."""
        execution = {name: getattr(trial.config, name) for name in EXECUTION}
        is_alike = cost_key(replace(own.config, **execution)) == cost_key(trial.config)
        return trial is own or (shares_loss(own.config) and is_alike)
