"""Which batch size, checkpointing and kernels a trial runs on: the fastest that might fit.

Those knobs leave the loss alone, and the learning rate leaves speed and memory alone. So a few
trainings and a few probes give the numbers of their whole product.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress, product

from sweeper.core.errors import NoResultError
from sweeper.core.knob import Point
from sweeper.core.knobs import KNOBS, TrialConfig
from sweeper.core.measures import SPEED, Cost, Loss
from sweeper.core.outcomes import Completed, Failed, OutOfMemory, PredictedOutOfMemory
from sweeper.core.sharing import (
    EXECUTION,
    GROWING,
    Key,
    cost_key,
    family,
    loss_key,
    needs_as_much_memory,
    setting,
    shares_loss,
)
from sweeper.core.units import format_size
from sweeper.search.setup import Setup
from sweeper.spec.domains import Range, count, is_inside, landmarks
from sweeper.study.pick import Pick, has_room
from sweeper.study.study import Study, undominated
from sweeper.study.trial import Trial

PredictPeak = Callable[[TrialConfig], int | None]

_MARGIN = 0.02  # A prediction that is nearer to the limit than this is really probed.
_MOST_UNCHECKED = 1000  # that look too large, before the smallest is run to check the predictor
_MOST_LISTED = 256  # With more sizes than this, those above one that is too large get no row.
_TRIES = 2  # in one run, for a training that is lost through no fault of its settings
_ANOTHER_MODEL = 1  # what loading one counts against a probe, as a distance
_UNLIKE_VALUES = 0.5  # the distance between two values of a knob that has no scale of slowness


@dataclass(frozen=True)
class Wish:
    """A trial that the sampler would like to run."""

    point: Point
    fraction: float
    parent: int | None = None


class Executions:
    def __init__(self, setup: Setup, predict: PredictPeak) -> None:
        domains = setup.spec.domains
        self._setup = setup
        self._predict = predict
        self._predicted: dict[Key, tuple[TrialConfig, int | None]] = {}  # by `cost_key`
        self._choices = list(product(*(landmarks(domains[name]) for name in EXECUTION)))
        self._is_endless = any(isinstance(d, Range) and not d.whole for d in domains.values())
        self._is_vast = math.prod(count(domains[name]) for name in GROWING) > _MOST_LISTED
        self._earlier: int | None = None  # how many trials had ended before this run
        self.is_searched = len(self._choices) > 1

    def first_that_fits(self, study: Study, wishes: Iterable[Wish]) -> Trial | None:
        """It may also be one that is clearly too large, which is recorded and never runs."""
        settled = self._settled(study)
        diverged = {loss_key(trial.config) for trial in study.trials if trial.has_diverged}
        listed = {self._listed_as(t.config) for t in study.trials if t.state == "predicted_oom"}
        forecast = MemoryForecast(study)
        unchecked: list[Trial] = []
        for wish in self._known_bad_last(study, wishes):
            self._setup.check_stop()
            config = self._setup.rules.resolve(wish.point)
            if not config or (config, wish.fraction) in settled or loss_key(config) in diverged:
                continue
            if self._is_vast and self._is_above_too_large(config, forecast):
                continue
            trial = Trial(-1, config, fraction=wish.fraction, parent=wish.parent)
            predicted = self._predicted_bytes(study, config)
            trial = replace(trial, point=dict(wish.point), predicted_peak_memory_bytes=predicted)
            verdict = forecast.verdict(config, predicted) if wish.parent is None else None
            # The baseline is the first trial, so it is what checks the predictor.
            if not verdict or (config == study.manifest.baseline_config and not study.ended):
                return trial
            if not forecast.is_checked:
                unchecked.append(trial)
                if len(unchecked) >= _MOST_UNCHECKED:
                    break
            elif self._listed_as(config) not in listed:
                return replace(trial, outcome=verdict)
        # Until one real trial has checked the predictor, it rules nothing out.
        smallest = min(unchecked, key=lambda t: t.predicted_peak_memory_bytes or 0, default=None)
        return None if study.running else smallest

    def _settled(self, study: Study) -> set[tuple[TrialConfig, float]]:
        """What is not to be run again. A kill from outside, or a long one's crash, may pass."""
        self._earlier = len(study.ended) if self._earlier is None else self._earlier
        tries: Counter[tuple[TrialConfig, float]] = Counter()
        for place, trial in enumerate([*study.ended, *study.running]):
            is_long_crash = isinstance(trial.outcome, Failed) and trial.parent is not None
            if is_long_crash or getattr(trial.outcome, "external", False):
                tries[trial.config, trial.fraction] += place >= self._earlier
            elif trial.uses_budget:
                tries[trial.config, trial.fraction] = _TRIES
        return {key for key, made in tries.items() if made >= _TRIES}

    def _known_bad_last(self, study: Study, wishes: Iterable[Wish]) -> Iterator[Wish]:
        """By what another study has found. A goal needs them only if nothing else trains."""
        later = []
        for wish in wishes:
            if self._setup.warm_start.found_bad(self._setup.rules.resolve(wish.point)):
                later.append(wish)
            else:
                yield wish
        yield from () if study.manifest.goal and study.complete else later

    def _is_above_too_large(self, config: TrialConfig, forecast: "MemoryForecast") -> bool:
        if cost_key(config) in self._predicted:
            return False
        too_large = (
            each for each, size in self._predicted.values() if forecast.verdict(each, size)
        )
        is_above = any(needs_as_much_memory(config, other) for other in too_large)
        return is_above or bool(forecast.verdict(config, None))

    def _predicted_bytes(self, study: Study, config: TrialConfig) -> int | None:
        key = cost_key(config)
        if key not in self._predicted and self._setup.spec.search.predict_memory:
            alike = (
                t.predicted_peak_memory_bytes for t in study.ended if cost_key(t.config) == key
            )
            self._predicted[key] = config, next(filter(None, alike), None) or self._predict(config)
        return self._predicted[key][1] if key in self._predicted else None

    def _listed_as(self, config: TrialConfig) -> object:
        """With a continuous range, one row stands for every trial that needs the same memory."""
        return cost_key(config) if self._is_endless or self._setup.spec.goal else config

    def options(self, point: Point) -> Iterator[tuple[Point, TrialConfig]]:
        """The point under each execution that can run it."""
        for values in self._choices:
            option = {**point, **dict(zip(EXECUTION, values, strict=True))}
            if config := self._setup.rules.resolve(option):
                yield option, config

    def any_config(self, point: Point) -> TrialConfig | None:
        return next((config for _, config in self.options(point)), None)

    def fastest_first(self, study: Study, point: Point) -> list[Point]:
        """By measured speed. Failing that, recomputing costs more than a smaller batch."""

        def rank(option: tuple[Point, TrialConfig]) -> tuple[float, ...]:
            config = option[1]
            timed = study.costs.get(cost_key(config))
            slowness = [_slowness(config, name) for name in reversed(EXECUTION)]
            return SPEED.badness(timed.result) if timed else 0, _last_resorts(config), *slowness

        return [option for option, _ in sorted(self.options(point), key=rank)]

    def fastest_measured(self, study: Study, trial: Trial) -> Point:
        """Its settings on the fastest execution that was timed, with room to spare if any has."""
        points = (trial.point | _execution_of(other) for other in self._timed(study))
        options = [(trial.point, trial)]
        for point in points if shares_loss(trial.config) else ():
            config = self._setup.rules.resolve(point)
            if config and (timed := study.costs.get(cost_key(config))):
                options.append((point, timed))
        return max(options, key=lambda o: (has_room(study, o[1]), SPEED.of(o[1].result)))[0]

    def _timed(self, study: Study) -> list[Trial]:
        """A trial for each execution that was timed, unless it lies outside the space."""
        allowed = {name: self._setup.spec.domains[name] for name in EXECUTION}
        return [trial for trial in study.costs.values() if is_inside(trial.point, allowed)]

    def probes_made(self, study: Study) -> int:
        trained = {cost_key(trial.config) for trial in study.trials if trial.has_trained}
        return len(study.costs.keys() - trained)

    def probes(self, study: Study) -> Iterator[Point]:
        """Executions that the frontier's families lack: far from those timed, and near the best."""
        leading = {family(trial.config) for trial in study.frontier}
        bests = [best for best in _best_of_each_family(study) if family(best.config) in leading]
        scored = []
        for place, best in enumerate(bests):
            timed = [
                t.config for t in study.costs.values() if family(t.config) == family(best.config)
            ]
            for point, config in self.options(best.point):
                if cost_key(config) not in study.costs:
                    novelty = min([1.0, *(_distance(config, other) for other in timed)])
                    remoteness = _distance(config, best.config) / 2 + _last_resorts(config)
                    is_loaded = config.model == study.ended[-1].config.model
                    remoteness += place / len(bests) + (0 if is_loaded else _ANOTHER_MODEL)
                    scored.append((novelty - remoteness, point))
        yield from (point for _, point in sorted(scored, key=lambda pair: -pair[0]))

    def closing(self, study: Study) -> Iterator[Point]:
        """Trials that train nothing: the pick on its fastest execution, and the frontier's gaps."""
        tried = {trial.config for trial in study.trials}
        points: list[Point] = []
        with suppress(NoResultError):
            pick = Pick().of(study)
            points.append(self.fastest_measured(study, pick))
            alike = [
                trial for trial in study.complete if setting(trial.config) == setting(pick.config)
            ]
            if shares_loss(pick.config) and not any(has_room(study, trial) for trial in alike):
                points += self.fastest_first(study, pick.point)
        offers = [
            (best, timed)
            for best in _best_of_each_family(study)
            for timed in self._timed(study)
            if family(timed.config) == family(best.config)
        ]
        results = [
            Completed.of(timed.result.cost(0), best.result.loss(0)) for best, timed in offers
        ]
        results += [trial.result for trial in study.frontier]
        joining = compress(offers, undominated(results, study.manifest.objectives))
        points += [best.point | _execution_of(timed) for best, timed in joining]
        return (point for point in points if self._setup.rules.resolve(point) not in tried)


class MemoryForecast:
    """Which configurations are clearly too large, by predictions that measurements keep honest.

    It scales a prediction by the lowest ratio of measured to predicted peaks so far, and lowers
    that again by as much as the ratios disagree.
    """

    def __init__(self, study: Study) -> None:
        predicted = ((t.result, t.predicted_peak_memory_bytes) for t in study.complete)
        ratios = [result.peak_memory_bytes / size for result, size in predicted if size]
        self._limit = study.manifest.memory_limit_bytes
        self._ratio = min(ratios) ** 2 / max(ratios) if ratios else 1.0
        self._ran_out = [
            t for t in study.trials if isinstance(t.outcome, OutOfMemory) and not t.outcome.external
        ]
        self.is_checked = bool(ratios or self._ran_out)

    def verdict(self, config: TrialConfig, predicted: int | None) -> PredictedOutOfMemory | None:
        for trial in self._ran_out:
            if needs_as_much_memory(config, trial.config):
                is_same = cost_key(config) == cost_key(trial.config)
                amount = "the same memory as" if is_same else "no less memory than"
                return PredictedOutOfMemory(f"needs {amount} trial {trial.number}, which ran out")
        if predicted and predicted * self._ratio > self._limit * (1 + _MARGIN):
            sizes = f"{format_size(predicted)}, and the limit is {format_size(self._limit)}"
            return PredictedOutOfMemory(f"would need {sizes}")
        return None


def known_loss(study: Study, config: TrialConfig) -> Loss | None:
    same = study.losses.get(loss_key(config))
    is_shared = study.manifest.space["search"]["share_training"]
    return same.result.loss(same.number) if same and is_shared else None


def known_cost(study: Study, config: TrialConfig, is_long: bool) -> Cost | None:
    """A short trial times it again if the error is large, unless the search is to be cheap."""
    same = study.costs.get(cost_key(config))
    is_shared = study.manifest.space["search"]["share_training"]
    is_good_enough = same and (same.result.is_reliable or study.manifest.ends_by_itself)
    if same and (is_long or (is_shared and is_good_enough)):
        return same.result.cost(same.number)
    return None


def _best_of_each_family(study: Study) -> list[Trial]:
    """The lowest loss of all first. Only those inside the space whose loss can be shared."""
    best: dict[Key, Trial] = {}
    for trial in sorted(study.losses.values(), key=lambda t: study.manifest.loss.of(t.result)):
        if shares_loss(trial.config) and trial.number not in study.manifest.outside:
            best.setdefault(family(trial.config), trial)
    return list(best.values())


def _execution_of(trial: Trial) -> dict[str, object]:
    return {name: trial.point[name] for name in EXECUTION}


def _last_resorts(config: TrialConfig) -> int:
    return sum(getattr(config, name) in KNOBS[name].last_resorts for name in EXECUTION)


def _slowness(config: TrialConfig, name: str) -> float:
    scale = KNOBS[name].slowness
    return scale(getattr(config, name)) if scale else 0


def _distance(a: TrialConfig, b: TrialConfig) -> float:
    unlike = [name for name in EXECUTION if getattr(a, name) != getattr(b, name)]
    return sum(abs(_slowness(a, name) - _slowness(b, name)) or _UNLIKE_VALUES for name in unlike)
