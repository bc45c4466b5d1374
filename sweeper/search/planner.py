"""Choose the next trial, and work out how little of it must really run."""

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from itertools import chain

from sweeper.core.knob import Point
from sweeper.core.knobs import TrialConfig
from sweeper.core.outcomes import PredictedOutOfMemory
from sweeper.core.sharing import Key, cost_key, family, loss_key
from sweeper.results.trial import Trial
from sweeper.search.measured import Measured
from sweeper.search.memory_forecast import MemoryForecast
from sweeper.search.order import TrialOrder
from sweeper.search.sampler import candidates
from sweeper.search.setup import Setup
from sweeper.search.store import StudyStore
from sweeper.spec.domains import Choice, Range
from sweeper.training.job import Job, Rival

PredictPeak = Callable[[TrialConfig], int | None]

# After this many candidates that look too large, the smallest is run to check the predictor.
_MOST_UNCHECKED = 1000
_LEAST_STINT = 3  # trials in a row on one model, if its share of the budget allows


@dataclass(frozen=True)
class Proposal:
    """The next trial: as the space writes it, as a worker gets it, and its predicted peak."""

    point: Point
    job: Job
    predicted_bytes: int | None


class Planner:
    """Takes the first candidate that is new, can run, and is not clearly too large."""

    def __init__(self, setup: Setup, store: StudyStore, on_skip: Callable[[Trial], None]) -> None:
        self._setup, self._store, self._on_skip = setup, store, on_skip
        self._predicted: dict[Key, int | None] = {
            cost_key(trial.config): trial.predicted_peak_memory_bytes
            for trial in store.trials
            if trial.predicted_peak_memory_bytes
        }
        domains = self._setup.domains.values()
        self._endless = any(isinstance(domain, Range) and not domain.whole for domain in domains)

    def propose(self, busy: Collection[TrialConfig], predict: PredictPeak) -> Proposal | None:
        """None once nothing new is left that might fit. Skipped configurations are recorded."""
        trials = self._store.trials
        forecast = MemoryForecast(trials, self._setup.manifest.memory_limit_bytes)
        done = {trial.config for trial in trials if trial.uses_budget} | set(busy)
        skipped = {
            self._skip_key(trial.config) for trial in trials if trial.state == "predicted_oom"
        }
        too_large: list[Proposal] = []
        chosen = None
        for point in chain(self._unfinished(), self._setup.first, self._candidates(busy)):
            config = self._setup.rules.resolve(point)
            if config is None or config in done:
                continue
            if not self._setup.search.predict_memory:
                return Proposal(point, self._job(config), None)
            if (key := cost_key(config)) not in self._predicted:
                self._predicted[key] = predict(config)
            proposal = Proposal(point, self._setup.job(config), self._predicted[key])
            if not (verdict := forecast.verdict(config, proposal.predicted_bytes)):
                chosen = proposal
                break
            if not forecast.is_checked:
                too_large.append(proposal)
                if len(too_large) >= _MOST_UNCHECKED:
                    break
            elif self._skip_key(config) not in skipped:
                skipped.add(self._skip_key(config))
                self._skip(proposal, verdict)
        if too_large and not chosen and not busy:
            # Until one real trial has checked the predictor, it rules nothing out.
            chosen = min(too_large, key=lambda offer: offer.predicted_bytes or 0)
        return chosen and replace(chosen, job=self._job(chosen.job.config))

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
            points = candidates(self._store, allowed, search.sampler, self._setup.seed)
            if search.sampler == "tpe" and search.share_training:
                points = TrialOrder(self._store, allowed, self._setup.rules, busy).order(
                    points, left
                )
            yield from (point for point in points if allowed is domains or point["model"] == model)

    def _model_to_stay_on(self) -> str | None:
        """Loading a model is slow, so each gets half its share of the trials in one stint."""
        names = list(self._setup.samples)
        if len(names) == 1 or self._setup.search.sampler == "grid":
            return None
        ran = [trial.config.model for trial in self._store.trials if trial.uses_budget]
        share = self._setup.budget.trials // len(names)
        stint = max(1, min(share, max(_LEAST_STINT, share // 2)))
        if ran and ran[-stint:] != [ran[-1]] * stint:
            return ran[-1]
        return next((name for name in names if name not in ran), None)

    def _job(self, config: TrialConfig) -> Job:
        measured, search = Measured(self._store.trials), self._setup.search
        on_frontier = self._store.snapshot().frontier_numbers
        rivals = [
            Rival(
                trial.number,
                trial.result,
                same_cost=cost_key(trial.config) == cost_key(config),
                may_stop_it=search.stop_early
                and trial.config.model == config.model
                and trial.config.effective_batch_size == config.effective_batch_size,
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
