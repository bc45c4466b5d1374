"""Throughput, from repeated passes over the same few optimizer steps."""

import time
from collections.abc import Sequence
from statistics import mean, stdev

import torch

from sweeper.data.example import Example
from sweeper.training.trainer import Trainer, chunks

# Passes at least, and seconds at least. Passes of a few milliseconds are mostly noise.
_BRIEF, _THOROUGH = (2, 0.1), (4, 1.0)
_MOST_PASSES = 12


def time_steps(
    trainer: Trainer, examples: list[Example], rival_speeds: Sequence[float]
) -> tuple[float, float]:
    """Tokens per second and its standard error. The rate is zero, so the weights do not move.

    `rival_speeds` are of trials that would beat this one if they were also faster. Unless one
    clearly is, this trial may reach the frontier, and is timed for longer.
    """
    steps = [(step, 0.0) for step in chunks(examples, trainer.config.effective_batch_size)]
    tokens, on_gpu = sum(map(len, examples)), trainer.device.type == "cuda"
    if on_gpu:  # A GPU loads a kernel when it first meets a shape that needs it.
        list(trainer.train(steps))
    seconds: list[float] = []
    for passes, duration in (_BRIEF, _THOROUGH):
        while len(seconds) < passes or (sum(seconds) < duration and len(seconds) < _MOST_PASSES):
            if on_gpu:
                torch.cuda.synchronize()
            start = time.perf_counter()
            list(trainer.train(steps))
            seconds.append(time.perf_counter() - start)
        speed = tokens / mean(seconds)
        error = speed * stdev(seconds) / mean(seconds) / len(seconds) ** 0.5
        if any(rival > speed + 2 * error for rival in rival_speeds):
            break
    return speed, error
