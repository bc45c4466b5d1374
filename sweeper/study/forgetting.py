"""What a setting has been seen to forget, and what it would in the goal's whole training."""

import math
from statistics import fmean

from sweeper.core.knobs import TrialConfig
from sweeper.core.measures import FORGETTING
from sweeper.core.sharing import family, setting
from sweeper.study.study import Study
from sweeper.study.trial import Trial

_LEAST = 0.005  # nats. Less is noise.
# Until trials say otherwise, forgetting goes as the rate and as the root of the length, and mixing
# in general rows leaves this much of it. These only order the search, and are never reported.
_LENGTH_POWER = 0.5
_LEFT_BY_MIXING = 0.25
_CLEARLY_LESS = 0.8  # times another's


def measured(study: Study, config: TrialConfig) -> float | None:
    """After the longest training of those settings."""
    longest = study.longest(config)
    return FORGETTING.get(longest.result) if longest else None


def is_allowed(study: Study, trial: Trial) -> bool:
    limit = study.manifest.max_forgetting
    return limit is None or (measured(study, trial.config) or 0) <= limit


def excess(study: Study, config: TrialConfig) -> float:
    """How far above `goal.max_forgetting` the goal's training is expected to end."""
    limit = study.manifest.max_forgetting
    if limit is None:
        return 0
    seen = [t for t in study.trainings if t.is_complete and FORGETTING.get(t.result) is not None]
    if not seen:
        return 0

    def nearness(trial: Trial) -> tuple[object, ...]:
        is_same = setting(trial.config) == setting(config)
        return is_same, family(trial.config) == family(config), trial.fraction

    closest = max(map(nearness, seen))
    nearest = [trial for trial in seen if nearness(trial) == closest]
    if setting(nearest[0].config) == setting(config) and nearest[0].fraction == 1:
        return max(0, FORGETTING.of(nearest[0].result) - limit)
    power = _length_power(seen)

    def pressure(config: TrialConfig, fraction: float) -> float:
        mixing = _LEFT_BY_MIXING if config.retain_share else 1
        return math.log(max(config.learning_rate, 1e-12) * mixing) + power * math.log(
            fraction * config.epochs
        )

    level = fmean(_log_forgetting(each) - pressure(each.config, each.fraction) for each in nearest)
    return max(0, math.exp(level + pressure(config, 1)) - limit)


def _length_power(seen: list[Trial]) -> float:
    longest = max(seen, key=lambda trial: trial.fraction)
    alike = (trial for trial in seen if setting(trial.config) == setting(longest.config))
    shortest = min(alike, key=lambda trial: trial.fraction)
    if shortest.fraction == longest.fraction:
        return _LENGTH_POWER
    growth = _log_forgetting(longest) - _log_forgetting(shortest)
    return max(0, growth / math.log(longest.fraction / shortest.fraction))


def _log_forgetting(trial: Trial) -> float:
    return math.log(max(_LEAST, FORGETTING.of(trial.result)))


def share_left(trial: Trial, other: Trial) -> float:
    """Of the other's forgetting, at one length. It is 1 unless that is clearly less."""
    ours = FORGETTING.get(trial.result)
    theirs = FORGETTING.get(other.result)
    if ours is None or theirs is None or theirs - ours < 2 * _LEAST or theirs <= 0:
        return 1
    return ours / theirs if ours < _CLEARLY_LESS * theirs else 1
