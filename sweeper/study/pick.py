"""Choose one trial of a study.

For a goal it is the best forecast, and among those that are equal within noise the one that forgets
least, or else the fastest. Otherwise it is the lowest loss on the fastest settings that fit, or
what the user prefers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sweeper.core.errors import InputError, NoResultError, suggest
from sweeper.core.intervals import NORMAL_QUANTILE
from sweeper.core.measures import EVAL_LOSS, MEMORY, SPEED, Measure
from sweeper.core.sharing import Key, loss_key, setting
from sweeper.core.units import format_duration, format_need, format_size, parse_duration
from sweeper.study import forgetting
from sweeper.study.forecast import Estimate, Forecast
from sweeper.study.study import Study
from sweeper.study.trial import Trial

PREFERENCES = ("goal", "balanced", "speed", "memory", "loss")
_ROOM = 0.05  # of the memory limit, left free for fragmentation and for other programs
_CAUTION = 0.5  # standard deviations that count against a forecast, so that evidence wins a tie
_MOST_NOISE = 0.01  # A larger share of the loss is never given up, however noisy it is.
_LEAST_SAVING = 0.05  # of the training's time, beyond its error, to count as faster


@dataclass(frozen=True)
class Recommendation:
    trial: Trial
    estimate: Estimate
    runner_up: Trial | None
    in_place_of: Trial | None  # with a better forecast, but only within noise


@dataclass(frozen=True)
class Pick:
    """What the user asks for: one trial by its number, or a preference within limits."""

    trial: int | None = None
    prefer: str | None = None
    max_memory: int | None = None
    max_loss: float | None = None

    def __post_init__(self) -> None:
        if self.prefer not in (None, *PREFERENCES):
            raise InputError(f"Cannot prefer {self.prefer!r}. {suggest(self.prefer, PREFERENCES)}")
        if self.trial is not None and {self.prefer, self.max_memory, self.max_loss} != {None}:
            raise InputError("Name a trial, or give a preference and limits, but not both.")

    def of(self, study: Study) -> Trial:
        if self.trial is not None:
            return _numbered(study, self.trial)
        if not study.frontier:
            raise NoResultError("No trial of this study has completed.")
        if found := self.recommendation(study):
            return found.trial
        if self.prefer == "balanced":
            scores = [_scores(study, measure) for measure in study.manifest.objectives]
            frontier = self._within_limits(study, study.frontier)
            return min(frontier, key=lambda t: sorted((s[t.number] for s in scores), reverse=True))
        candidates = self._within_limits(study, study.frontier if self.prefer else _inside(study))
        losses = _losses_ranked_by_finalists(study)

        def rank(trial: Trial) -> tuple[float, ...]:
            speed = SPEED.badness(trial.result)
            memory = MEMORY.of(trial.result)
            loss = losses[trial.number]
            by_loss = loss, not has_room(study, trial), speed, memory
            return {"speed": (speed, loss), "memory": (memory, loss, speed)}.get(
                self.prefer or "", by_loss
            )

        ranked = sorted(candidates, key=rank)
        return ranked[0] if self.prefer else _least_forgetting(Forecast(study), ranked[0], ranked)

    def recommendation(self, study: Study) -> Recommendation | None:
        """The pick with its reasons, if it is made for the study's goal."""
        if self.prefer == "goal" and not study.manifest.goal:
            raise InputError(
                "This study has no goal. Add `goal: {}` to its space, and run it anew."
            )
        is_for_goal = study.manifest.goal and self.trial is None and self.prefer in (None, "goal")
        if not (is_for_goal and study.complete):
            return None
        return recommend(study, self._within_limits(study, _inside(study)))

    def _within_limits(self, study: Study, trials: list[Trial]) -> list[Trial]:
        loss = EVAL_LOSS if study.manifest.pairs else study.manifest.loss
        trials = _within_max_forgetting(study, trials)
        if self.max_memory is not None:
            least = min(MEMORY.of(trial.result) for trial in trials)
            trials = [trial for trial in trials if MEMORY.of(trial.result) <= self.max_memory]
            if not trials:
                raise NoResultError(
                    f"No trial fits in {format_size(self.max_memory)}. "
                    f"The smallest needs {format_need(least)}."
                )
        if self.max_loss is not None:
            losses = [loss.of((study.longest(t.config) or t).result) for t in trials]
            if study.manifest.goal and loss is study.manifest.loss:  # At the goal's length.
                losses = np.exp(Forecast(study).log_losses([t.config for t in trials])[0]).tolist()
            lowest = min(losses)
            trials = [
                t for t, own in zip(trials, losses, strict=True) if own <= self.max_loss + 1e-12
            ]
            if not trials:
                which = "trial" if self.max_memory is None else "trial that fits"
                raise NoResultError(
                    f"No {which} has {loss.name} of {self.max_loss:g} or less. "
                    f"The lowest is {lowest:.4f}."
                )
        return trials


def recommend(study: Study, trials: Sequence[Trial]) -> Recommendation:
    """Among these complete trials of the study."""
    forecast = Forecast(study)
    options = _fastest_of_each_setting(study, _usable(study, forecast, trials))
    means, deviations = forecast.log_losses([trial.config for trial in options])
    risk = {t.number: m + _CAUTION * d for t, m, d in zip(options, means, deviations, strict=True)}
    candidates = options
    if study.manifest.max_forgetting is not None:  # Only a full training shows that it holds.
        candidates = [trial for trial in options if is_fully_trained(study, trial)] or options
    best = leader(forecast, sorted(candidates, key=lambda trial: risk[trial.number]))

    def is_equal_and_faster(trial: Trial) -> bool:
        noise = min(_MOST_NOISE, forecast.noise(trial.config, best.config))
        error = sum(each.result.relative_error for each in (trial, best))
        saving = 1 - study.training_seconds(trial) / study.training_seconds(best)
        is_equal = risk[trial.number] - risk[best.number] <= noise
        is_worse = forecast.clearly_better(best.config, trial.config)
        return is_equal and not is_worse and saving > _LEAST_SAVING + error

    if is_fully_trained(study, best):  # Any training is slower than none.
        rivals = [trial for trial in options if is_fully_trained(study, trial)]
    else:
        rivals = options

    chosen = _least_forgetting(forecast, best, rivals)
    if chosen is best:
        faster = (t for t in rivals if is_equal_and_faster(t) and _left(forecast, best, t) == 1)
        chosen = min(faster, key=study.training_seconds, default=best)
    others = [trial for trial in options if trial is not chosen]
    second = min(others, key=lambda trial: risk[trial.number], default=None)
    in_place_of = None if chosen is best else best
    return Recommendation(chosen, forecast.estimate(chosen.config), second, in_place_of)


def _least_forgetting(forecast: Forecast, best: Trial, trials: Sequence[Trial]) -> Trial:
    """Of the best, and those that are equal to it within noise."""

    def is_equal(trial: Trial) -> bool:
        if (gap := forecast.measured_gap(trial.config, best.config)) > _MOST_NOISE:
            return False
        is_close = gap <= NORMAL_QUANTILE * forecast.noise(trial.config, best.config)
        return is_close and not forecast.clearly_better(best.config, trial.config)

    return min([best, *filter(is_equal, trials)], key=lambda trial: _left(forecast, trial, best))


def _left(forecast: Forecast, trial: Trial, other: Trial) -> float:
    pair = forecast.longest_of_both(trial.config, other.config)
    return forgetting.share_left(*pair) if pair else 1


def _within_max_forgetting(study: Study, trials: list[Trial]) -> list[Trial]:
    """Those that have not been seen to forget more, and if possible are not expected to."""
    if not (allowed := [trial for trial in trials if forgetting.is_allowed(study, trial)]):
        least = min(forgetting.measured(study, trial.config) or 0 for trial in trials)
        raise NoResultError(
            f"Every setting forgets more than goal.max_forgetting allows. The least is {least:.3f} "
            "nats. Allow lower rates, or name general rows in data.retain and search retain_share."
        )
    excesses = [forgetting.excess(study, trial.config) for trial in allowed]
    return [t for t, excess in zip(allowed, excesses, strict=True) if excess == min(excesses)]


def leader(forecast: Forecast, by_loss: Sequence[Trial]) -> Trial:
    """The first, unless the goal's own metric clearly prefers a later one."""
    best = by_loss[0]
    for trial in by_loss[1:]:
        if forecast.clearly_better(trial.config, best.config):
            best = trial
    return best


def is_fully_trained(study: Study, trial: Trial) -> bool:
    longest = study.longest(trial.config)
    return longest is not None and longest.fraction == 1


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


def _inside(study: Study) -> list[Trial]:
    """The complete trials that the present space allows, if there are any."""
    return [t for t in study.complete if t.number not in study.manifest.outside] or study.complete


def _numbered(study: Study, number: int) -> Trial:
    longer = (study.short_trial_of(each) for each in study.ended if each.number == number)
    number = next(longer, number)
    found = next((trial for trial in study.trials if trial.number == number), None)
    if found and found.is_complete:
        return found
    fault = f"Trial {number} is {found.state}, not complete" if found else f"No trial is {number}"
    numbers = ", ".join(str(trial.number) for trial in study.frontier) or "none"
    raise InputError(f"{fault}. The frontier's trials are: {numbers}.")


def _scores(study: Study, measure: Measure) -> dict[int, float]:
    """By trial, from 0 for the frontier's best to 1 for its worst."""
    if measure is study.manifest.loss:
        losses = _losses_ranked_by_finalists(study)
        values = {trial.number: losses[trial.number] for trial in study.frontier}
    else:
        values = _levelled_within_error(study.frontier, measure)
    best, worst = min(values.values()), max(values.values())
    return {number: (value - best) / (worst - best or 1) for number, value in values.items()}


def _levelled_within_error(trials: list[Trial], measure: Measure) -> dict[int, float]:
    """A trial whose error bar touches that of a better one counts as just as good."""
    values, leader, reach = {}, 0.0, -math.inf
    for trial in sorted(trials, key=lambda trial: measure.badness(trial.result)):
        value, error = measure.badness(trial.result), measure.error_of(trial.result)
        if value - error > reach:
            leader, reach = value, value + error
        values[trial.number] = leader
    return values


def _losses_ranked_by_finalists(study: Study) -> dict[int, float]:
    """If two settings were both trained for longer, the longer result ranks them.

    They exchange their short losses to that end, so that every loss stays on one scale.
    """
    loss = study.manifest.loss
    short = {loss_key(trial.config): loss.of(trial.result) for trial in study.complete}
    longest = max((trial.fraction for trial in study.finalists), default=0)
    longer = {
        loss_key(trial.config): loss.of(trial.result) if trial.is_complete else math.inf
        for trial in study.finalists
        if trial.fraction == longest
        if loss_key(trial.config) in short and trial.state in ("complete", "stopped")
    }
    places = sorted(short[key] for key in longer)
    ranked = dict(zip(sorted(longer, key=longer.__getitem__), places, strict=True))
    # A finalist that diverged is worse than any trial.
    ranked |= {key: 2 * max(short.values()) for key in longer if longer[key] == math.inf}
    return {
        trial.number: ranked.get(loss_key(trial.config), loss.of(trial.result))
        for trial in study.complete
    }
