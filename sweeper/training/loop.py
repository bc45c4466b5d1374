"""The training loop. Trials and the final training both run it, so they train alike."""

import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import islice

import torch

from sweeper.core.knobs import TrialConfig
from sweeper.data.example import Example
from sweeper.training.memory import PeakMeter
from sweeper.training.optimizers import learning_rate
from sweeper.training.trainer import Trainer


class Diverged(Exception):
    """A step's loss is not finite."""


def count_steps(examples: int, config: TrialConfig) -> int:
    return math.ceil(examples / config.effective_batch_size)


def train(
    trainer: Trainer,
    examples: Iterable[Example],
    steps: int,
    seed: int,
    first_step: int = 0,
    meter: PeakMeter | None = None,
) -> Iterator[tuple[float, int]]:
    """Yields each step's loss and tokens. `examples` begin at `first_step`, of `steps` in all."""
    stream, config = iter(examples), trainer.config
    for step in range(first_step, steps):
        taken = list(islice(stream, config.effective_batch_size))
        # Seeded by the step, dropout needs no random state in a checkpoint.
        torch.manual_seed(hash((seed, step, trainer.parallelism.group.rank)) % 2**32)
        with meter.if_heaviest(taken, step, training=True) if meter else nullcontext():
            loss = trainer.step(taken, learning_rate(config, step, steps))
        if not math.isfinite(loss):
            raise Diverged(f"the loss is {loss} at step {step + 1}")
        yield loss, sum(map(len, taken))
