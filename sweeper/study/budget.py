"""How the work of a study with a goal is divided. It is counted in full trainings."""

import math

AUTO_LIMIT = 2
USUAL_WORK = 1.45  # of a whole search under `auto`, for estimates of its time
ROUNDING = 1e-9
# The share of the rows that a short trial takes, if the goal has at least this many steps.
_SHARES = {384: 1 / 32, 100: 1 / 16, 32: 1 / 8, 16: 1 / 4, 0: 1}


def trial_share(goal_steps: float, budget: float | str) -> float:
    """It is 1 where short trials would say nothing, or leave no room for the goal's training."""
    share = next(share for steps, share in _SHARES.items() if goal_steps >= steps)
    limit = limit_of(budget)
    return 1 if 1 <= limit < 1 + share else min(share, limit)


def limit_of(budget: float | str) -> float:
    return AUTO_LIMIT if isinstance(budget, str) else budget


def full_trainings(limit: float) -> int:
    """How many of the best recipes train at full length."""
    return max(1, int(limit // 2))


def left_for_short_trials(limit: float, spent: float, trained_in_full: int) -> float:
    """Room is kept for the full trainings to come, or for one more if they are done."""
    left = limit - spent + ROUNDING
    return left - min(math.floor(left), max(1, full_trainings(limit) - trained_in_full))
