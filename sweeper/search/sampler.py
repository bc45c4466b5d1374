"""The whole method of the search: which settings train next, and for how long.

A *setting* is a value for each knob that bears on the loss. An *execution* is a value for each
knob that bears only on speed and memory, such as the batch size. A *rung* is a length of training.

1. Every setting starts on the first rung, as a short trial. Each later rung trains the most
   promising settings again for longer, as in successive halving (Jamieson and Talwalkar, 2016).
2. Promise is the lower confidence bound of the loss at the goal's length (Srinivas et al., 2010),
   by the Gaussian process in `study/loss_model.py`. So a setting that starts slowly keeps its turn
   for as long as it might win.
3. Each training runs on the fastest execution that fits. A few *probes* time other executions
   without training, which finds the fastest and fills in the frontier.

A space without a goal has one rung, and its budget counts trials. `search.finalists` adds a second.
The sampler keeps no history of its own, so a study that was killed goes on as it would have.
"""

import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from sweeper.core.knob import Point
from sweeper.core.knobs import TrialConfig
from sweeper.core.measures import SPEED
from sweeper.core.sharing import FAMILY, SETTING, Key, loss_key, setting
from sweeper.search.execution import Executions, PredictPeak, Wish, known_loss
from sweeper.search.setup import Setup
from sweeper.spec.domains import Choice, draw, ends, every_point, is_inside, steps
from sweeper.spec.schema import FINALIST_LENGTH
from sweeper.study.forecast import Forecast
from sweeper.study.pick import is_in_time, leader
from sweeper.study.study import Study
from sweeper.study.trial import Trial

_OPTIMISM = 1.0  # standard deviations that count in a setting's favour, except at full length
_CANDIDATES = 200  # new settings that are ranked at a time
_MIDDLE = 1 / 4  # of the goal's rows
_FULL_FROM = 2  # From this budget on, half of it goes to trainings of the goal's whole length.
_FIRST_PART = 0.375  # of the rest goes to the first rung, before any longer training starts
_WARM_PART = 0.15  # of the budget at most goes to another study's best
_PROBES = 6  # in a study with a goal
_TRAINED_PART = 0.4  # of `budget.trials` train before the probes start, and as many again probe
_IN_A_ROW = 4  # trials on one model, since loading another is slow
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Rung:
    fraction: float  # of the goal's rows that each of its trainings takes
    allowance: float  # full trainings, for this rung and the earlier ones together


def rungs(budget: float, first: float) -> list[Rung]:
    if first >= 1:
        return [Rung(1, budget)]
    shorter = budget - budget // _FULL_FROM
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
            if study.manifest.goal:
                yield from self._for_goal(study)
            else:
                yield from self._for_frontier(study, trials_left)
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
        if not spec.goal or spent < _WARM_PART * spec.budget.full_trainings:
            yield from self._setup.warm_points

    def _for_goal(self, study: Study) -> Iterator[Wish]:
        budget = self._setup.spec.budget.full_trainings
        made = self._trainings(study)
        spent = [(trial.fraction, study.work(trial.config, trial.fraction)) for trial in made]
        probes_left = _PROBES - self._executions.probes_made(study)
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
                yield from self._short(self._executions.probes(study) if probes_left > 0 else ())
                yield Wish(
                    self._executions.fastest_measured(study, short), rung.fraction, short.name
                )
        if not study.running:
            yield from self._short(self._executions.probes(study) if probes_left > 0 else ())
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
        draws = 0 if spec.search.sampler == "grid" else _CANDIDATES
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
        candidates = [pair for key, pair in self._candidates(study).items() if key not in closed]
        if not self._setup.spec.search.is_guided and fraction == self._first:
            yield from candidates
            return
        means, deviations = forecast.log_losses([config for _, config in candidates])
        bounds = means - (0 if fraction == 1 > self._first else _OPTIMISM) * deviations
        ranked = [candidates[place] for place in np.argsort(bounds, kind="stable")]
        trained = [found for _, config in ranked if (found := study.longest(config))]
        if trained and (best := leader(forecast, trained)) is not trained[0]:
            yield best.point, best.config  # The goal's own metric clearly prefers it.
        yield from ranked

    def _candidates(self, study: Study) -> dict[Key, tuple[Point, TrialConfig]]:
        """The settings that were tried, their neighbours, and others from all over the space."""
        spec = self._setup.spec
        rng = self._random(study)
        grid = {name: steps(domain) for name, domain in spec.domains.items()}
        allowed = {name: spec.domains[name] for name in SETTING}
        grid |= {name: Choice(grid[name].values[:1]) for name in grid.keys() - allowed}
        points: list[Point] = [trial.point for trial in study.complete]
        if math.prod(len(ends(domain)) for domain in grid.values()) <= _CANDIDATES:
            others = list(every_point(grid, rng))
        elif spec.search.sampler == "grid":
            others = list(islice(every_point(grid, rng), len(points) + _CANDIDATES))
        else:
            others = [draw(grid, rng) for _ in range(_CANDIDATES)]
            for best in sorted(study.complete, key=lambda trial: trial.result.eval_loss)[:1]:
                others += [best.point | {k: value} for k in SETTING for value in ends(grid[k])]
        if spec.search.sampler != "grid":
            rng.shuffle(others)
        found: dict[Key, tuple[Point, TrialConfig]] = {}
        for point in (*points, *others):
            if is_inside(point, allowed) and (config := self._executions.any_config(point)):
                found.setdefault(setting(config), (point, config))
        return found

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
