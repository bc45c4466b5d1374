"""The whole method of the search: which settings train next, and for how long.

A *setting* is a value for each knob that bears on the loss. An *execution* is a value for each
knob that bears only on speed and memory, such as the batch size. A *rung* is a length of training.

1. The first trial is the prior's best guess, from `study/prior.py`.
2. Every setting starts on the first rung, as a short trial. A Gaussian process around the prior, in
   `study/loss_model.py`, forecasts any setting's loss at the goal's length.
3. By default a second rate is tried. Trials then go on while one is likely to gain enough for its
   work (`study/worth.py`), and the best trains at full length, in the best size that fits.
4. A budget that is a number is spent as in successive halving (Jamieson and Talwalkar, 2016): each
   later rung trains the most promising settings again for longer. Promise is the lower confidence
   bound of the forecast (Srinivas et al., 2010), so a slow starter keeps its turn while it may win.
5. Each training runs on the fastest execution that fits. A few *probes* time other executions
   without training, which finds the fastest and fills in the frontier.

A space without a goal has one rung, and its budget counts trials. `search.finalists` adds a second.
The sampler keeps no history of its own, so a study that was killed goes on as it would have.
"""

import math
import random
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from sweeper.core.errors import NoResultError
from sweeper.core.knob import Point
from sweeper.core.knobs import TrialConfig
from sweeper.core.measures import SPEED
from sweeper.core.sharing import FAMILY, Key, loss_key, setting
from sweeper.search.candidates import CANDIDATES, candidates
from sweeper.search.execution import Executions, PredictPeak, Wish, known_loss
from sweeper.search.setup import Setup
from sweeper.spec.domains import draw, ends, every_point, is_inside, landmarks
from sweeper.spec.schema import FINALIST_LENGTH
from sweeper.study import forgetting, prior
from sweeper.study.forecast import Forecast
from sweeper.study.pick import Pick, is_fully_trained, is_in_time, leader
from sweeper.study.study import Study
from sweeper.study.trial import Trial
from sweeper.study.worth import least_gain

_OPTIMISM = 1.0  # standard deviations that count in a setting's favour, except at full length
_MIDDLE = 1 / 4  # of the goal's rows
_PER_FULL = 2  # Of so many trainings in a budget, one is of the goal's whole length.
_FIRST_PART = 0.375  # of the rest goes to the first rung, before any longer training starts
_WARM_PART = 0.15  # of the budget at most goes to another study's best
_PROBES = 6  # at most, in a study with a goal
# Unless the budget is a number above 1, probes take a tenth of the goal's steps, at about 6 each.
_STEPS_PER_PROBE = 60
_MOST_NOISE = 0.02  # A gain above this share of the loss is sought, however noisy the rows are.
_TRAINED_PART = 0.4  # of `budget.trials` train before the probes start, and as many again probe
_FEWEST_FAILURES = 4  # trainings that give no result, before a search with no work left gives up
_FULL_TRIES = 2  # trainings at full length, if the first forgets more than the goal allows
_IN_A_ROW = 4  # trials on one model, since loading another is slow
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Rung:
    fraction: float  # of the goal's rows that each of its trainings takes
    allowance: float  # full trainings, for this rung and the earlier ones together


def rungs(budget: float, first: float) -> list[Rung]:
    if first >= 1:
        return [Rung(1, budget)]
    shorter = budget - max(budget // _PER_FULL, budget > 1 + first)
    if 2 * first > _MIDDLE:
        return [Rung(first, shorter), Rung(1, budget)]
    has_plenty = shorter >= 4 * _MIDDLE
    opening = _FIRST_PART * shorter if has_plenty else max(shorter - _MIDDLE, shorter / 2)
    return [Rung(first, opening), Rung(_MIDDLE, shorter), Rung(1, budget)]


class RungSampler(optuna.samplers.BaseSampler):
    """Optuna's `ask` cannot answer "wait", so `plan` comes first, and `ask` takes its choice."""

    def __init__(self, setup: Setup, predict: PredictPeak) -> None:
        self._setup = setup
        self._executions = Executions(setup, predict)
        self._first = setup.manifest.first_fraction
        self._planned: Trial | None = None

    def plan(self, study: Study) -> Trial | None:
        """The first wish that is new and might fit. None if nothing can start now."""
        self._planned = self._executions.first_that_fits(study, self._wishes(study))
        return self._planned

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, Any]:
        return {}

    def sample_relative(self, study: Any, trial: FrozenTrial, search_space: Any) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: Any, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        assert self._planned
        return self._planned.point[param_name.partition(" ")[0]]

    def _wishes(self, study: Study) -> Iterator[Wish]:
        """Every trial that would be worth running now, the most worthwhile first."""
        short = [trial for trial in (*study.trials, *study.running) if trial.parent is None]
        trials_left = self._setup.spec.most_trials - sum(trial.uses_budget for trial in short)
        yield from self._unfinished(study, trials_left)
        if trials_left > 0:
            yield from self._short(self._given(study))
            budget = self._setup.spec.budget.full_trainings
            if not study.manifest.goal:
                yield from self._for_frontier(study, trials_left)
            elif budget == "auto":
                yield from self._while_it_pays(study)
            else:
                yield from self._spending(study, budget)
        if not study.manifest.goal and not any(t.parent is None for t in study.running):
            yield from self._finalists(study)

    def _unfinished(self, study: Study, trials_left: float) -> Iterator[Wish]:
        """Trainings that were cut short. Each goes on from its checkpoint."""
        for trial in study.ended:
            was_cut = trial.state == "interrupted" or getattr(trial.outcome, "external", False)
            has_room = trials_left > 0 or trial.parent is not None
            if was_cut and has_room and is_inside(trial.point, self._setup.spec.domains):
                yield Wish(trial.point, trial.fraction, trial.parent)

    def _given(self, study: Study) -> Iterator[Point]:
        """The user's baseline, which always runs, and another study's best."""
        spec = self._setup.spec
        if spec.baseline:
            yield spec.baseline_point
        spent = study.work_done + self._first * len(study.running)
        budget = 1 if spec.budget.full_trainings == "auto" else spec.budget.full_trainings
        if not spec.goal or spent < _WARM_PART * budget:
            yield from self._setup.warm_points

    def _while_it_pays(self, study: Study) -> Iterator[Wish]:
        pick = None
        with suppress(NoResultError):
            pick = Pick().of(study)
        is_allowed = pick is not None and pick.number not in study.manifest.outside
        pick = pick if is_allowed else None
        if not (pick and self._first < 1 and is_fully_trained(study, pick)):
            # One that is likely to forget too much only stands in until another is found.
            sound = pick if pick and not forgetting.excess(study, pick.config) else None
            for point in chain(self._worth_trying(study, sound), self._mixtures(study, pick)):
                yield from self._short(self._executions.fastest_first(study, point))
        if study.running:
            return
        yield from self._probes(study)
        inside = (t for t in study.trainings if t.name not in study.manifest.outside)
        full = [t for t in inside if t.fraction == 1 and t.is_complete and study.work(t.config, 1)]
        is_done = len(full) >= _FULL_TRIES or any(forgetting.is_allowed(study, t) for t in full)
        if pick and not is_done:
            yield Wish(self._executions.fastest_measured(study, pick), 1, pick.number)
        yield from self._short(self._executions.closing(study))

    def _worth_trying(self, study: Study, pick: Trial | None) -> Iterator[Point]:
        """The likeliest gain first. Each comes in every size, and the first that fits runs."""
        forecast = Forecast(study)
        top_rank = int(max(ends(study.domains["lora_rank"])))

        def apart_from_size(config: TrialConfig) -> Key:
            rank = max(config.lora_rank, top_rank)
            return setting(replace(config, lora_rank=rank, quantization="none"))

        made = self._trainings(study)
        tried = {apart_from_size(t.config) for t in made if t.name not in study.manifest.outside}
        untried: dict[Key, tuple[Point, TrialConfig]] = {}
        for point, config in self._ranked(study, self._first):
            if apart_from_size(config) not in tried and self._might_be_in_time(study, config):
                untried.setdefault(apart_from_size(config), (point, config))
        ranked = list(untried.values())
        gains = [math.inf] * len(ranked)
        noise = 0.0
        if pick and ranked:
            gains = forecast.likely_gains([config for _, config in ranked], pick.config).tolist()
            noises = [forecast.noise(pick.config, trial.config) for trial in study.complete]
            noise = min([_MOST_NOISE, *filter(None, noises)]) if any(noises) else 0
        elif study.running:
            return  # Until the first guess has been tried, nothing is known to pay.
        rates = {trial.config.learning_rate for trial in made}
        spent = study.trial_work + sum(study.work(t.config, t.fraction) for t in study.running)
        for gain, (point, config) in sorted(zip(gains, ranked, strict=True), key=lambda g: -g[0]):
            least = least_gain(len(made), spent, study.work(config, self._first))
            # One trial cannot tell a flat task from a rate that is far too low.
            is_second_rate = len(rates) == 1 and config.learning_rate not in rates
            pays = gain >= max(least, noise) or (is_second_rate and self._first < 1)
            if pays and (math.isfinite(least) or len(made) < _FEWEST_FAILURES):
                yield from self._sizes(point, top_rank)

    def _mixtures(self, study: Study, pick: Trial | None) -> Iterator[Point]:
        """The pick at each `retain_share`. These gain no loss, but may forget less for nothing."""
        if not pick or self._first == 1:
            return
        tried = {trial.config.retain_share for trial in self._trainings(study)}
        for share in ends(self._setup.spec.domains["retain_share"]):
            if share not in tried and math.isfinite(least_gain(0, study.trial_work, self._first)):
                yield pick.point | {"retain_share": share}

    def _sizes(self, point: Point, top_rank: int) -> Iterator[Point]:
        """The best loss first. A rank past the top of an open range comes only as it is."""
        domains = self._setup.spec.domains
        if int(point["lora_rank"]) > top_rank:
            yield point
            return
        for quantization in filter(domains["quantization"].holds, prior.QUANTIZATIONS):
            for rank in sorted(landmarks(domains["lora_rank"]), reverse=True):
                yield {**point, "quantization": quantization, "lora_rank": rank}

    def _might_be_in_time(self, study: Study, config: TrialConfig) -> bool:
        """At the speed of the fastest trial so far."""
        at_its_length = (
            replace(trial, config=replace(trial.config, epochs=config.epochs))
            for trial in study.complete
        )
        return not study.complete or any(is_in_time(study, trial) for trial in at_its_length)

    def _probes(self, study: Study) -> Iterator[Wish]:
        budget = self._setup.spec.budget.full_trainings
        allowed: float = _PROBES
        if study.complete and (budget == "auto" or budget <= 1):
            config = study.complete[0].config
            goal_steps = study.manifest.size(config, 1)[1] / config.effective_batch_size
            allowed = min(_PROBES, goal_steps // _STEPS_PER_PROBE)
            if not any(is_in_time(study, trial) for trial in study.complete):
                allowed = _PROBES
        if self._executions.probes_made(study) < allowed:
            yield from self._short(self._executions.probes(study))

    def _spending(self, study: Study, budget: float) -> Iterator[Wish]:
        made = self._trainings(study)
        spent = [(trial.fraction, study.work(trial.config, trial.fraction)) for trial in made]
        for rung in rungs(budget, self._first):
            if rung.fraction == 1 > self._first and any(t.fraction < 1 for t in study.running):
                return  # The dearest choice waits for all the evidence.
            up_to_here = sum(work for fraction, work in spent if fraction <= rung.fraction)
            left = min(rung.allowance - up_to_here, budget - sum(work for _, work in spent))
            left = left if made else 1  # Or a small budget would give no result at all.
            for point, config in self._ranked(study, rung.fraction) if left > 0 else ():
                short = study.losses.get(loss_key(config)) or study.longest(config)
                # A setting's short trial comes first, which also measures its speed and memory.
                fractions = {rung.fraction} if short else {self._first, rung.fraction}
                if study.work(config, sum(fractions)) > left + _ROUNDING:
                    continue
                if not short:
                    yield from self._short(self._executions.fastest_first(study, point))
                    continue
                # Probes come before it, so that the long trainings run on the fastest execution.
                yield from self._probes(study)
                yield Wish(
                    self._executions.fastest_measured(study, short), rung.fraction, short.name
                )
        if not study.running:
            yield from self._probes(study)
            yield from self._short(self._executions.closing(study))

    def _for_frontier(self, study: Study, trials_left: float) -> Iterator[Wish]:
        spec = self._setup.spec
        if spec.search.is_guided and spec.search.share_training:
            part = _TRAINED_PART * spec.most_trials
            if len(self._trainings(study)) < part:
                yield from self._new_settings(study)
            yield from self._short(self._untried_ends(study))
            closing = list(self._executions.closing(study))
            if self._executions.probes_made(study) < part and trials_left > len(closing):
                yield from self._short(self._executions.probes(study))
            yield from self._short(closing)
            yield from self._new_settings(study)
            yield from self._short(self._executions.probes(study))
        # The rest comes in the end, so that a space is known for certain to be used up.
        rng = self._random(study)
        draws = 0 if spec.search.sampler == "grid" else CANDIDATES
        yield from self._short(draw(spec.domains, rng) for _ in range(draws))
        yield from self._short(every_point(spec.domains, rng))

    def _new_settings(self, study: Study) -> Iterator[Wish]:
        ranked = list(self._ranked(study, self._first))
        models = [trial.config.model for trial in self._trainings(study)]
        turn = min(
            _IN_A_ROW, _TRAINED_PART * self._setup.spec.most_trials / len(study.manifest.models)
        )
        if models and models[-math.ceil(turn) :].count(models[-1]) < turn:
            ranked.sort(key=lambda pair: pair[1].model != models[-1])
        else:
            ranked.sort(key=lambda pair: pair[1].model in models)
        for point, _ in ranked:
            yield from self._short(self._executions.fastest_first(study, point))

    def _untried_ends(self, study: Study) -> Iterator[Point]:
        """The best setting with each end of a knob that trades loss for memory."""
        if not study.complete:
            return
        best = min(study.complete, key=lambda trial: study.manifest.loss.of(trial.result))
        tried = self._trainings(study)
        for name in FAMILY:
            values = ends(study.domains[name])
            is_numeric = not any(isinstance(value, str) for value in values)
            for value in (min(values), max(values)) if is_numeric else values:
                if all(trial.point[name] != value for trial in tried):
                    yield from self._executions.fastest_first(study, best.point | {name: value})

    def _finalists(self, study: Study) -> Iterator[Wish]:
        """The frontier's best. Trials that share a loss would train alike, so others go first."""
        loss = study.manifest.loss
        best = sorted(study.frontier, key=lambda t: (loss.of(t.result), SPEED.badness(t.result)))
        firsts = {loss_key(trial.config): trial for trial in reversed(best)}
        best.sort(key=lambda trial: trial is not firsts[loss_key(trial.config)])
        for trial in best[: self._setup.spec.search.finalists]:
            yield Wish(trial.point, FINALIST_LENGTH, trial.number)

    def _ranked(self, study: Study, fraction: float) -> Iterator[tuple[Point, TrialConfig]]:
        """The settings that have not trained for that long, the most promising first."""
        forecast = Forecast(study)
        closed = forecast.diverged | self._too_slow(study)
        closed |= {setting(t.config) for t in self._trainings(study) if t.fraction >= fraction}
        closed |= {setting(trial.config) for trial in study.running}
        offered = candidates(self._setup.spec, study, self._executions, self._random(study))
        open_ones = [pair for key, pair in offered.items() if key not in closed]
        excesses = [forgetting.excess(study, config) for _, config in open_ones]
        least = min(excesses, default=0)
        open_ones = [pair for pair, own in zip(open_ones, excesses, strict=True) if own == least]
        if not self._setup.spec.search.is_guided and fraction == self._first:
            yield from open_ones
            return
        means, deviations = forecast.log_losses([config for _, config in open_ones])
        is_sober = fraction == 1 > self._first or (study.manifest.goal and not study.complete)
        bounds = np.round(means - (0 if is_sober else _OPTIMISM) * deviations, 12)
        ranked = [open_ones[place] for place in np.argsort(bounds, kind="stable")]
        trained = [found for _, config in ranked if (found := study.longest(config))]
        if trained and (best := leader(forecast, trained)) is not trained[0]:
            yield best.point, best.config  # The goal's own metric clearly prefers it.
        yield from ranked

    def _too_slow(self, study: Study) -> set[Key]:
        """For `goal.time`, on every execution that has been timed."""
        if self._executions.is_searched and not self._executions.probes_made(study):
            return set()
        in_time = {setting(trial.config) for trial in study.complete if is_in_time(study, trial)}
        return {setting(trial.config) for trial in study.complete} - in_time

    def _trainings(self, study: Study) -> list[Trial]:
        """Those that are done, and those that are under way. A running probe trains nothing."""
        running = (
            t for t in study.running if t.parent is not None or not known_loss(study, t.config)
        )
        return [*study.trainings, *running]

    def _short(self, points: Iterable[Point]) -> Iterator[Wish]:
        return (Wish(point, self._first) for point in points)

    def _random(self, study: Study) -> random.Random:
        """Seeded by the count of trials too, or a resumed study would repeat its first draws."""
        count = sum(trial.has_trained or trial.is_complete for trial in study.ended)
        return random.Random(f"{self._setup.spec.seed} {count + len(study.running)}")
