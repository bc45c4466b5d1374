"""Choose the next trial, and work out how little of it must really run."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, product

from sweeper.core.knob import Point
from sweeper.core.knobs import PAIR_KNOBS, TrialConfig
from sweeper.core.outcomes import PredictedOutOfMemory
from sweeper.core.sharing import (
    GROWING,
    TUNING,
    Key,
    cost_key,
    family,
    loss_key,
    needs_as_much_memory,
)
from sweeper.search.measured import Measured
from sweeper.search.memory_forecast import MemoryForecast
from sweeper.search.order import TrialOrder
from sweeper.search.sampler import candidates
from sweeper.search.setup import Setup
from sweeper.search.store import StudyStore
from sweeper.spec.domains import Choice, Domain, Range, ends, is_inside
from sweeper.study.trial import Trial
from sweeper.workers.job import Job, Rival

PredictPeak = Callable[[TrialConfig], int | None]

# After this many candidates that look too large, the smallest is run to check the predictor.
_MOST_UNCHECKED = 1000
# In a space with more memory configurations, those above one that is too large get no row.
_MOST_LISTED = 256
_SAME_CURVE = ("model", "effective_batch_size", *PAIR_KNOBS)  # for two losses to compare by step
_LEAST_STINT = 3  # trials in a row on one model, if its share of the budget allows


@dataclass(frozen=True)
class Proposal:
    """The next trial: as the space writes it, as a worker gets it, and its predicted peak."""

    point: Point
    job: Job
    predicted_bytes: int | None
    share: float | None = None  # of the goal's rows
    longer_than: Trial | None = None  # It is no new trial, but a longer training of this one.


class Planner:
    """Takes the first candidate that is new, can run, and is not clearly too large."""

    def __init__(
        self,
        setup: Setup,
        store: StudyStore,
        on_skip: Callable[[Trial], None],
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self._setup, self._store = setup, store
        self._on_skip, self._check_stop = on_skip, check_stop
        self._predicted: dict[TrialConfig, int | None] = {}  # one for each `cost_key`
        self._by_cost: dict[Key, int | None] = {}
        for trial in store.trials:
            if trial.predicted_peak_memory_bytes:
                self._remember(trial.config, trial.predicted_peak_memory_bytes)
        domains = setup.domains
        self._endless = any(isinstance(each, Range) and not each.whole for each in domains.values())
        self._is_vast = math.prod(_count(domains[name]) for name in GROWING) > _MOST_LISTED

    def propose(self, busy: Collection[Proposal], predict: PredictPeak) -> Proposal | None:
        """None once nothing new is left that might fit. Skipped configurations are recorded."""
        configs = [each.job.config for each in busy]
        if first := self.first_runnable(self._setup.first, configs, predict):
            return first
        if self._is_vast and not self._store.snapshot().complete and not busy:
            # Memory only grows from the smallest, so if none of those fits, nothing does.
            smallest = self.first_runnable(self._smallest(), configs, predict)
            if smallest is None or self._is_too_large(smallest):
                return smallest
        points = chain(self._unfinished(), self._bad_ones_last(self._candidates(configs)))
        return self.first_runnable(points, configs, predict)

    def _bad_ones_last(self, points: Iterator[Point]) -> Iterator[Point]:
        later = []
        for point in points:
            if self._setup.warm_start.found_bad(self._setup.rules.resolve(point)):
                later.append(point)
            else:
                yield point
        yield from later

    def first_runnable(
        self, points: Iterable[Point], busy: Collection[TrialConfig], predict: PredictPeak
    ) -> Proposal | None:
        trials, forecast = self._store.trials, self._forecast()
        done = {trial.config for trial in trials if trial.uses_budget} | set(busy)
        diverged = {loss_key(t.config) for t in trials if getattr(t.outcome, "diverged", False)}
        skipped = {self._skip_key(t.config) for t in trials if t.state == "predicted_oom"}
        too_large = [each for each, size in self._predicted.items() if forecast.verdict(each, size)]
        unchecked: list[Proposal] = []
        for point in points:
            self._check_stop()
            if not (is_inside(point, self._setup.domains) or point in self._setup.first):
                continue  # It stems from a trial that a narrowed space has left outside.
            config = self._setup.rules.resolve(point)
            if config is None or config in done or loss_key(config) in diverged:
                continue
            if self._is_vast and cost_key(config) not in self._by_cost:
                is_above = any(needs_as_much_memory(config, other) for other in too_large)
                if is_above or forecast.verdict(config, None):
                    continue
            proposal = Proposal(point, self._setup.job(config), self._predict(config, predict))
            verdict = forecast.verdict(config, proposal.predicted_bytes)
            # The baseline is the first trial, so it is what checks the predictor.
            if not verdict or (config == self._setup.manifest.baseline_config and not trials):
                return replace(proposal, job=self.job(config))
            if self._is_vast and config not in too_large:
                too_large.append(config)
            if not forecast.is_checked:
                unchecked.append(proposal)
                if len(unchecked) >= _MOST_UNCHECKED:
                    break
            elif self._skip_key(config) not in skipped:
                skipped.add(self._skip_key(config))
                self._skip(proposal, verdict)
        if unchecked and not busy:
            # Until one real trial has checked the predictor, it rules nothing out.
            smallest = min(unchecked, key=lambda offer: offer.predicted_bytes or 0)
            return replace(smallest, job=self.job(smallest.job.config))
        return None

    def _forecast(self) -> MemoryForecast:
        return MemoryForecast(self._store.trials, self._setup.manifest.memory_limit_bytes)

    def _is_too_large(self, proposal: Proposal) -> bool:
        return bool(self._forecast().verdict(proposal.job.config, proposal.predicted_bytes))

    def _predict(self, config: TrialConfig, predict: PredictPeak) -> int | None:
        if self._setup.search.predict_memory and cost_key(config) not in self._by_cost:
            self._remember(config, predict(config))
        return self._by_cost.get(cost_key(config))

    def _remember(self, config: TrialConfig, size: int | None) -> None:
        self._predicted[config] = self._by_cost[cost_key(config)] = size

    def _smallest(self) -> Iterator[Point]:
        """The least batch and rank, under each choice of the other knobs that bear on memory."""
        domains = self._setup.domains
        values = {name: ends(domain) for name, domain in domains.items()}
        values |= {name: (min(values[name]),) for name in (*GROWING, "learning_rate")}
        values |= {name: values[name][:1] for name in TUNING}
        return (dict(zip(values, each, strict=True)) for each in product(*values.values()))

    def _skip_key(self, config: TrialConfig) -> object:
        """With a continuous range, one row stands for every trial that needs the same memory."""
        return cost_key(config) if self._endless else config

    def _skip(self, proposal: Proposal, verdict: PredictedOutOfMemory) -> None:
        config = proposal.job.config
        number = self._store.begin(proposal.point, config)
        trial = Trial(number, config, verdict, time.time(), 0, proposal.predicted_bytes)
        self._store.finish(trial)
        self._on_skip(trial)

    def _unfinished(self) -> Iterator[Point]:
        """Interrupted trials, and skipped ones, which a corrected forecast may now let through."""
        ran = {trial.config for trial in self._store.trials if trial.uses_budget}
        return (
            self._store.point(trial)
            for trial in list(self._store.trials)
            if trial.config not in ran
        )

    def _candidates(self, busy: Collection[TrialConfig]) -> Iterator[Point]:
        search, domains = self._setup.search, self._setup.domains
        left = self._setup.budget.trials - self._store.used - len(busy)
        model = self._model_to_stay_on()
        for allowed in [domains | {"model": Choice((model,))}, domains] if model else [domains]:
            points = candidates(
                self._store,
                allowed,
                search.sampler,
                self._setup.seed,
                self._setup.warm_start.trials,
            )
            if search.sampler == "tpe" and search.share_training:
                points = TrialOrder(self._store, allowed, self._setup.rules, busy).order(
                    points, left
                )
            yield from (point for point in points if allowed is domains or point["model"] == model)

    def _model_to_stay_on(self) -> str | None:
        """Loading a model is slow, so each gets half its share of the trials in one stint."""
        names = list(self._setup.rules.models)
        if len(names) == 1 or self._setup.search.sampler == "grid":
            return None
        ran = [trial.config.model for trial in self._store.trials if trial.uses_budget]
        share = self._setup.budget.trials // len(names)
        stint = max(1, min(share, max(_LEAST_STINT, share // 2)))
        if ran and ran[-stint:] != [ran[-1]] * stint:
            return ran[-1]
        return next((name for name in names if name not in ran), None)

    def job(self, config: TrialConfig) -> Job:
        measured, search = Measured(self._store.trials), self._setup.search
        on_frontier = self._store.snapshot().frontier_numbers
        rivals = [
            Rival(
                trial.number,
                trial.result,
                same_cost=cost_key(trial.config) == cost_key(config),
                # Under a goal, a training that starts slowly may still end best.
                may_stop_it=search.stop_early
                and not self._setup.manifest.goal
                and all(getattr(trial.config, k) == getattr(config, k) for k in _SAME_CURVE),
            )
            for trial in measured.complete
            if trial.number in on_frontier or family(trial.config) == family(config)
        ]
        job = replace(
            self._setup.job(config), rivals=rivals, yardstick_seconds=measured.yardstick_seconds
        )
        if search.share_training:
            if same := measured.losses.get(loss_key(config)):
                job = replace(job, loss=same.result.loss(same.number))
            if (same := measured.costs.get(cost_key(config))) and same.result.is_reliable:
                job = replace(job, cost=same.result.cost(same.number))
        return job


def _count(domain: Domain) -> float:
    return len(domain.values) if isinstance(domain, Choice) else domain.high - domain.low + 1
