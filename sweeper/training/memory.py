"""What a trainer holds on its device, and the peak of a piece of its work."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from sweeper.devices.backend import Meter
from sweeper.training.loading import resident_tensors
from sweeper.training.optimizers import paged_bytes
from sweeper.training.trainer import Trainer
from sweeper.units import format_size


@contextmanager
def metered(trainer: Trainer, limit_bytes: float = math.inf) -> Iterator[Meter]:
    with trainer.backend.meter(_held_by(trainer), limit_bytes) as meter:
        yield meter
    meter.peak_bytes += paged_bytes(trainer.optimizer)
    if meter.peak_bytes > limit_bytes:
        raise torch.OutOfMemoryError(
            f"needs {format_size(meter.peak_bytes)} with its paged optimizer state "
            f"and the limit is {format_size(limit_bytes)}"
        )


def _held_by(trainer: Trainer) -> Iterator[Tensor]:
    yield from resident_tensors(trainer.model)
    yield from trainer.loss.working_tensors
    for state in trainer.optimizer.state.values():
        yield from (value for value in state.values() if isinstance(value, Tensor))
