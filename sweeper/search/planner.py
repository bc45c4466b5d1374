"""Choose the next trial, and work out how little of it must really run."""

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from itertools import chain

from sweeper.knobs import TrialConfig
from sweeper.record import Record
from sweeper.search.forecast import Forecast
from sweeper.search.guide import Guide
from sweeper.search.ledger import Ledger
from sweeper.search.sampler import candidates
from sweeper.search.setup import Setup
from sweeper.search.sharing import Key, Known, cost_key, family, loss_key
from sweeper.spec.domains import Choice, Range
from sweeper.spec.rules import Point
from sweeper.trial import Job, PredictedOutOfMemory, Rival

Predict = Callable[[TrialConfig], int | None]

# After this many candidates that look too large, the smallest is run to check the predictor.
_MOST_UNCHECKED = 1000


@dataclass(frozen=True)
class Proposal:
    point: Point
    job: Job
    predicted_bytes: int | None


class Planner:
    def __init__(self, setup: Setup, ledger: Ledger, on_skip: Callable[[Record], None]) -> None:
        self._setup, self._spec, self._ledger, self._on_skip = setup, setup.spec, ledger, on_skip
        self._predicted: dict[Key, int | None] = {
            cost_key(it.config): it.predicted_peak_memory_bytes
            for it in ledger.records
            if it.predicted_peak_memory_bytes
        }
        domains = self._spec.domains.values()
        self._endless = any(isinstance(it, Range) and not it.whole for it in domains)

    def propose(self, busy: Collection[TrialConfig], predict: Predict) -> Proposal | None:
        """None once nothing new is left that might fit. Skipped configurations are recorded."""
        records = self._ledger.records
        forecast = Forecast(records, self._setup.manifest.memory_limit_bytes)
        done = {it.config for it in records if it.uses_budget} | set(busy)
        skipped = {self._skip_key(it.config) for it in records if it.state == "predicted_oom"}
        too_large: list[Proposal] = []
        chosen = None
        for point in chain(self._unfinished(), self._setup.first, self._candidates(busy)):
            config = self._setup.rules.resolve(point)
            if config is None or config in done:
                continue
            if not self._spec.search.predict_memory:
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
            chosen = min(too_large, key=lambda it: it.predicted_bytes or 0)
        return chosen and replace(chosen, job=self._job(chosen.job.config))

    def _skip_key(self, config: TrialConfig) -> object:
        """With a continuous range, one row stands for every trial that needs the same memory."""
        return cost_key(config) if self._endless else config

    def _skip(self, proposal: Proposal, verdict: PredictedOutOfMemory) -> None:
        config = proposal.job.config
        number = self._ledger.begin(proposal.point, config)
        record = Record(number, config, verdict, time.time(), 0, proposal.predicted_bytes)
        self._ledger.finish(record)
        self._on_skip(record)

    def _unfinished(self) -> Iterator[Point]:
        """Interrupted trials, and skipped ones, which a corrected forecast may now let through."""
        ran = {it.config for it in self._ledger.records if it.uses_budget}
        return (self._ledger.point(it) for it in list(self._ledger.records) if it.config not in ran)

    def _candidates(self, busy: Collection[TrialConfig]) -> Iterator[Point]:
        search, domains = self._spec.search, self._spec.domains
        left = self._spec.budget.trials - self._ledger.used - len(busy)
        model = self._model_to_stay_on()
        for allowed in [domains | {"model": Choice((model,))}, domains] if model else [domains]:
            points = candidates(self._ledger, allowed, search.sampler, self._spec.seed)
            if search.sampler == "tpe" and search.share_training:
                points = Guide(self._ledger, allowed, self._setup.rules, busy).order(points, left)
            yield from (it for it in points if allowed is domains or it["model"] == model)

    def _model_to_stay_on(self) -> str | None:
        """Loading a model is slow, so each gets a stint of trials. Every one gets a first stint."""
        names = [source.name for source in self._spec.model]
        if len(names) == 1 or self._spec.search.sampler == "grid":
            return None
        ran = [it.config.model for it in self._ledger.records if it.uses_budget]
        share = self._spec.budget.trials // len(names)
        stint = max(1, min(share, max(3, share // 2)))
        if ran and ran[-stint:] != [ran[-1]] * stint:
            return ran[-1]
        return next((name for name in names if name not in ran), None)

    def _job(self, config: TrialConfig) -> Job:
        known, search = Known(self._ledger.records), self._spec.search
        on_frontier = self._ledger.frontier()
        rivals = [
            Rival(
                record.number,
                outcome,
                same_cost=cost_key(record.config) == cost_key(config),
                may_stop_it=search.stop_early
                and record.config.model == config.model
                and record.config.effective_batch_size == config.effective_batch_size,
            )
            for record, outcome in known.complete
            if record.number in on_frontier or family(record.config) == family(config)
        ]
        job = replace(
            self._setup.job(config), rivals=rivals, yardstick_seconds=known.yardstick_seconds
        )
        if search.share_training:
            if pair := known.losses.get(loss_key(config)):
                job = replace(job, loss=pair[1].loss(pair[0].number))
            if (pair := known.costs.get(cost_key(config))) and pair[1].is_reliable:
                job = replace(job, cost=pair[1].cost(pair[0].number))
        return job
