"""Under `budget.full_trainings: auto`: what one more trial must be likely to gain."""

import math

LEAST_GAIN = 0.005  # of the loss
_GAIN_PER_TRAINING = 0.08  # So a trial of over a sixteenth of the rows must gain more than that.
USUAL_WORK = 1.3  # full trainings in a whole search, for estimates of its time
_FREE_WORK, _MOST_WORK = 0.45, 1.0  # full trainings in all short trials together
_FREE_TRIALS = 6  # More of them mostly tell one seed's luck from another's.
_STEEP_GAIN = 0.1  # to go past the free work, or the free trials
_ROUNDING = 1e-9


def least_gain(trials: int, spent: float, cost: float) -> float:
    """The last two are in full trainings. The goal's own training is not counted."""
    if spent + cost > _MOST_WORK + _ROUNDING:
        return math.inf
    if spent + cost > _FREE_WORK + _ROUNDING or trials >= _FREE_TRIALS:
        return _STEEP_GAIN
    return max(LEAST_GAIN, _GAIN_PER_TRAINING * cost)
