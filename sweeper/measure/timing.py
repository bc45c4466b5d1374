"""The speed of each execution, from steps that were taken under each in turn.

Taking turns lets a slow minute of the machine hit all alike. On a CPU the yardstick is read after
each step, and corrects it. On a GPU the clock's figure stands.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from sweeper.core.measures import Speed
from sweeper.measure.yardstick import CALM, Yardstick

_FEWEST_STEPS = 2  # of each execution. A training that has too few is followed by idle steps.
_USUAL_STEPS = 4  # of each, if the training has them
_USUAL_STEPS_IN_ALL = 16
_GPU_WARM_UP_SECONDS = 2.0  # in which a power cap takes hold
# A disturbance slows the yardstick and a training unequally, so this share of it is error.
_UNCORRECTED_SHARE = 0.3


@dataclass(frozen=True)
class TimedStep:
    tokens: int
    seconds: float
    pace: float  # the yardstick's seconds around it, or 1 on a GPU


class Timing:
    """The executions are known by their places. The first step only warms the trainer up."""

    def __init__(self, executions: int, yardstick: Yardstick | None) -> None:
        self._steps: list[list[TimedStep]] = [[] for _ in range(executions)]
        self._yardstick = yardstick
        self._reading = 1.0
        self._warming_seconds = 0 if yardstick else _GPU_WARM_UP_SECONDS
        self._wanted = max(_USUAL_STEPS, _USUAL_STEPS_IN_ALL // executions)

    def add(self, execution: int, tokens: int, seconds: float) -> None:
        before = self._reading
        self._reading = self._yardstick.read() if self._yardstick else 1
        if self._warming_seconds >= 0:
            self._warming_seconds -= seconds
        else:
            self._steps[execution].append(TimedStep(tokens, seconds, (before + self._reading) / 2))

    @property
    def is_enough(self) -> bool:
        return min(map(len, self._steps)) >= _FEWEST_STEPS

    @property
    def is_plenty(self) -> bool:
        return min(map(len, self._steps)) >= self._wanted

    @property
    def least_timed(self) -> int:
        return min(range(len(self._steps)), key=lambda place: len(self._steps[place]))

    def speeds(self, reference_seconds: float | None) -> list[Speed]:
        """At the pace where the yardstick takes `reference_seconds`, or at the present one."""
        every = [step for steps in self._steps for step in steps]
        pace = fmean(step.pace for step in every)
        reference = (reference_seconds or pace) if self._yardstick else None
        best = self._yardstick.best_seconds if self._yardstick else pace
        disturbance = max(0.0, math.log(pace / best / CALM))
        # A few steps say little of their own spread, so all the executions' are pooled.
        squares = sum(miss**2 for steps in self._steps for miss in _misses(steps))
        spread = math.sqrt(squares / (len(every) - len(self._steps)))
        speeds = []
        for steps in self._steps:
            tokens = sum(step.tokens for step in steps)
            speed = tokens / sum(step.seconds / step.pace for step in steps) / (reference or 1)
            error = math.hypot(spread / math.sqrt(len(steps)), _UNCORRECTED_SHARE * disturbance)
            speeds.append(
                Speed(
                    tokens_per_second=speed,
                    tokens_per_second_error=speed * error,
                    uncorrected_tokens_per_second=tokens / sum(step.seconds for step in steps),
                    yardstick_seconds=reference,
                )
            )
        return speeds


def _misses(steps: Sequence[TimedStep]) -> list[float]:
    """How far each step's time is from what its tokens would take, as a share of a mean step's."""
    mean_time = fmean(step.seconds / step.pace for step in steps)
    mean_tokens = fmean(step.tokens for step in steps)
    return [step.seconds / step.pace / mean_time - step.tokens / mean_tokens for step in steps]
