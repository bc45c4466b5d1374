"""How a goal's budget is divided between trainings of different lengths."""

from dataclasses import dataclass

_MIDDLE = 1 / 4  # of the goal's rows
_FULL_FROM = 2  # From this budget on, half of it goes to trainings of the goal's whole length.
_TRIALS_PART = 0.375  # of the rest goes to the shortest trainings, before any longer one starts


@dataclass(frozen=True)
class Stage:
    share: float  # of the goal's rows that each of its trainings takes
    allowance: float  # full trainings, for this stage and the earlier ones together


def stages(budget: float, first_share: float) -> list[Stage]:
    if first_share >= 1:
        return [Stage(1, budget)]
    shorter = budget - (budget // _FULL_FROM)
    found = [Stage(first_share, shorter)]
    if 2 * first_share <= _MIDDLE and shorter >= 4 * _MIDDLE:
        found = [Stage(first_share, _TRIALS_PART * shorter), Stage(_MIDDLE, shorter)]
    elif 2 * first_share <= _MIDDLE:
        found = [Stage(first_share, max(shorter - _MIDDLE, shorter / 2)), Stage(_MIDDLE, shorter)]
    return [*found, Stage(1, budget)]
