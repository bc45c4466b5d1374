"""The pick for a goal: the best forecast, and among those equal within noise the fastest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sweeper.core.errors import NoResultError
from sweeper.core.sharing import Key, setting
from sweeper.core.units import format_duration, parse_duration
from sweeper.study.forecast import Estimate, Forecast
from sweeper.study.study import Study
from sweeper.study.trial import Trial

_ROOM = 0.05  # of the memory limit, left free for fragmentation and for other programs
_CAUTION = 0.5  # standard deviations that count against a forecast, so that evidence wins a tie
_MOST_NOISE = 0.01  # A larger share of the loss is never given up, however noisy it is.
_LEAST_SAVING = 0.05  # of the training's time, beyond its error, to count as faster


@dataclass(frozen=True)
class Recommendation:
    trial: Trial
    estimate: Estimate
    runner_up: Trial | None
    runner_up_gap: float  # the share by which its loss is forecast to be higher
    in_place_of: Trial | None  # a slower trial with a better forecast, but only within noise


def recommend(study: Study, trials: Sequence[Trial]) -> Recommendation:
    """Among these complete trials of the study."""
    forecast = Forecast(study)
    options = _fastest_of_each_setting(study, _usable(study, forecast, trials))
    means, doubts = forecast.log_losses([trial.config for trial in options])
    expected = {trial.number: float(mean) for trial, mean in zip(options, means, strict=True)}
    risk = {t.number: m + _CAUTION * d for t, m, d in zip(options, means, doubts, strict=True)}
    best = leader(forecast, sorted(options, key=lambda trial: risk[trial.number]))

    def is_equal_and_faster(trial: Trial) -> bool:
        noise = min(_MOST_NOISE, forecast.noise(trial.config, best.config))
        error = sum(_relative_error(each) for each in (trial, best))
        saving = 1 - study.training_seconds(trial) / study.training_seconds(best)
        is_equal = risk[trial.number] - risk[best.number] <= noise
        is_worse = forecast.clearly_better(best.config, trial.config)
        return is_equal and not is_worse and saving > _LEAST_SAVING + error

    chosen = min(filter(is_equal_and_faster, options), key=study.training_seconds, default=best)
    others = [trial for trial in options if trial is not chosen]
    second = min(others, key=lambda trial: risk[trial.number], default=None)
    gap = math.expm1(expected[second.number] - expected[chosen.number]) if second else 0
    in_place_of = None if chosen is best else best
    return Recommendation(chosen, forecast.estimate(chosen.config), second, gap, in_place_of)


def leader(forecast: Forecast, by_loss: Sequence[Trial]) -> Trial:
    """The first, unless the goal's own metric clearly prefers a later one."""
    best = by_loss[0]
    for trial in by_loss[1:]:
        if forecast.clearly_better(trial.config, best.config):
            best = trial
    return best


def has_room(study: Study, trial: Trial) -> bool:
    return trial.result.peak_memory_bytes <= (1 - _ROOM) * study.manifest.memory_limit_bytes


def is_in_time(study: Study, trial: Trial) -> bool:
    limit = (study.manifest.goal or {}).get("time")
    return not limit or study.training_seconds(trial) <= parse_duration(limit)


def _usable(study: Study, forecast: Forecast, trials: Sequence[Trial]) -> list[Trial]:
    sound = [trial for trial in trials if setting(trial.config) not in forecast.diverged]
    if not sound:
        raise NoResultError(
            "Every setting diverged in a longer training. Try lower learning rates."
        )
    if not (in_time := [trial for trial in sound if is_in_time(study, trial)]):
        fastest = min(sound, key=study.training_seconds)
        raise NoResultError(
            f"No training would end within goal.time. The fastest is trial {fastest.number}, "
            f"at about {format_duration(study.training_seconds(fastest))}."
        )
    return [trial for trial in in_time if has_room(study, trial)] or in_time


def _fastest_of_each_setting(study: Study, trials: Sequence[Trial]) -> list[Trial]:
    fastest: dict[Key, Trial] = {}
    for trial in sorted(trials, key=study.training_seconds):
        fastest.setdefault(setting(trial.config), trial)
    return list(fastest.values())


def _relative_error(trial: Trial) -> float:
    return trial.result.tokens_per_second_error / trial.result.tokens_per_second
