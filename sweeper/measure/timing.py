"""Throughput, from repeated passes over the same few optimizer steps.

On a CPU a disturbance only ever slows a pass, so the fastest passes count and the others are
retimed. The yardstick is read around each pass and within long ones, and corrects the speed.
On a GPU the latest passes count, just as the clock gives them.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, median_low, stdev

from sweeper.core.measures import Speed
from sweeper.core.outcomes import Phase
from sweeper.data.example import Example
from sweeper.measure.yardstick import CALM, Yardstick
from sweeper.training.trainer import Trainer, chunks

_AGREEMENT = 0.02  # Timing stops once the standard error of the passes that count is this small.
# The passes that count: two, and more for short ones, which are mostly noise, until they fill this.
_LEAST_COUNTED, _MOST_COUNTED, _COUNTED_SECONDS = 2, 4, 1.0
# If they do not agree, timing goes on for this many passes' time, within these seconds and passes.
_PATIENCE_PASSES, _PATIENCE_SECONDS = 30, 15.0
_LEAST_PASSES, _MOST_PASSES = 4, 16
_CLOCK_SECONDS = 2.0  # at least on a GPU, in which a power cap takes hold
_READING_SECONDS = 0.5  # between the readings within a pass
# A disturbance slows the yardstick and a training unequally, so this share of it is error.
_UNCORRECTED_SHARE = 0.3


@dataclass(frozen=True)
class Pass:
    """One timing of the steps, with the yardstick's time during it."""

    seconds: float
    yardstick_seconds: float


def time_steps(
    trainer: Trainer,
    examples: list[Example],
    yardstick: Yardstick,
    reference_seconds: float | None,
) -> Speed:
    """The speed at the pace where the yardstick takes `reference_seconds`, or at the present one.

    The rate is zero, so the weights do not move.
    """
    steps = list(chunks(examples, trainer.config.effective_batch_size))
    passes = [_time_pass(trainer, steps, yardstick, yardstick.read())]
    start = time.monotonic()  # The first pass may have had to load kernels.
    while True:
        patience = min(_PATIENCE_SECONDS, _PATIENCE_PASSES * min(timed.seconds for timed in passes))
        left = start + patience - time.monotonic()
        if is_settled(passes, yardstick.best_seconds, out_of_time=left <= 0):
            tokens = sum(map(len, examples))
            return speed_of(passes, tokens, yardstick.best_seconds, reference_seconds)
        reading = yardstick.wait_for_calm(left, lambda: trainer.on_phase("forward"))
        passes.append(_time_pass(trainer, steps, yardstick, reading))


def time_by_the_clock(trainer: Trainer, examples: list[Example]) -> Speed:
    """The first passes load kernels, and a card with a power cap starts faster than it goes on."""
    steps = list(chunks(examples, trainer.config.effective_batch_size))
    seconds: list[float] = []
    while True:
        trainer.backend.synchronize()
        start = time.perf_counter()
        with trainer.rehearsing():
            for step in steps:
                trainer.step(step, rate=0.0)
        trainer.backend.synchronize()
        seconds.append(time.perf_counter() - start)
        counted = seconds[-max(_LEAST_COUNTED, len(seconds) // 2) :]
        if len(counted) < _LEAST_COUNTED or sum(seconds) < _CLOCK_SECONDS:
            continue
        error = stdev(counted) / mean(counted) / math.sqrt(len(counted))
        is_out_of_time = len(seconds) >= _LEAST_PASSES and sum(seconds) > _PATIENCE_SECONDS
        if error <= _AGREEMENT or is_out_of_time:
            speed = sum(map(len, examples)) / mean(counted)
            return Speed(
                tokens_per_second=speed,
                tokens_per_second_error=speed * error,
                uncorrected_tokens_per_second=speed,
            )


def is_settled(passes: Sequence[Pass], best_seconds: float, out_of_time: bool) -> bool:
    if len(passes) >= (_LEAST_PASSES if out_of_time else _MOST_PASSES):
        return True
    counted = _counted(passes)
    if len(passes) < _wanted(passes) or _relative_error(counted) > _AGREEMENT:
        return False
    return out_of_time or mean(timed.yardstick_seconds for timed in counted) <= CALM * best_seconds


def speed_of(
    passes: Sequence[Pass], tokens: int, best_seconds: float, reference_seconds: float | None
) -> Speed:
    counted = _counted(passes)
    seconds, pace = (
        mean(timed.seconds for timed in counted),
        mean(timed.yardstick_seconds for timed in counted),
    )
    reference_seconds = reference_seconds or pace
    disturbance = max(0.0, math.log(pace / best_seconds / CALM))
    speed = tokens / seconds * pace / reference_seconds
    error = math.hypot(_relative_error(counted), _UNCORRECTED_SHARE * disturbance)
    return Speed(
        tokens_per_second=speed,
        tokens_per_second_error=speed * error,
        uncorrected_tokens_per_second=tokens / seconds,
        yardstick_seconds=reference_seconds,
    )


def _wanted(passes: Sequence[Pass]) -> int:
    fill = math.ceil(_COUNTED_SECONDS / min(timed.seconds for timed in passes))
    return max(_LEAST_COUNTED, min(_MOST_COUNTED, fill))


def _counted(passes: Sequence[Pass]) -> list[Pass]:
    """The fastest. If timing ended without agreement, the slower half never counts."""
    count = max(_LEAST_COUNTED, min(_wanted(passes), len(passes) // 2))
    return sorted(passes, key=lambda timed: timed.seconds)[:count]


def _relative_error(passes: Sequence[Pass]) -> float:
    corrected = [timed.seconds / timed.yardstick_seconds for timed in passes]
    return stdev(corrected) / mean(corrected) / math.sqrt(len(corrected))


def _time_pass(
    trainer: Trainer, steps: list[Sequence[Example]], yardstick: Yardstick, first_reading: float
) -> Pass:
    readings, report = [first_reading], trainer.on_phase
    seconds, start = 0.0, time.perf_counter()

    def stop_and_read() -> None:
        nonlocal seconds, start
        trainer.backend.synchronize()
        seconds += time.perf_counter() - start
        readings.append(yardstick.read())
        start = time.perf_counter()

    def on_phase(phase: Phase) -> None:
        report(phase)
        if time.perf_counter() - start > _READING_SECONDS:
            stop_and_read()

    trainer.on_phase = on_phase
    try:
        with trainer.rehearsing():
            for step in steps:
                trainer.step(step, rate=0.0)
    finally:
        trainer.on_phase = report
    stop_and_read()
    # The median, since a pause that falls within one reading has not slowed the pass.
    return Pass(seconds, median_low(readings))
