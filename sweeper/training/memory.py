"""The peak memory of a trainer's work."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from operator import ge

import torch
from torch import Tensor

from sweeper.core.units import format_size
from sweeper.data.example import Example
from sweeper.models.loading import resident_tensors
from sweeper.training.optimizers import paged_bytes
from sweeper.training.trainer import Trainer


@dataclass
class PeakMeter:
    """Keeps the highest peak of all that it has measured."""

    trainer: Trainer
    limit_bytes: float = math.inf
    peak_bytes: int = 0
    heaviest: list[list[int]] = field(default_factory=list)  # the sizes of batches that it measured

    @contextmanager
    def measuring(self) -> Iterator[None]:
        with self.trainer.backend.meter(self._held_tensors(), self.limit_bytes) as meter:
            yield
        self.peak_bytes = max(
            self.peak_bytes, meter.peak_bytes + paged_bytes(self.trainer.optimizer)
        )
        if self.peak_bytes > self.limit_bytes:
            raise torch.OutOfMemoryError(
                f"needs {format_size(self.peak_bytes)} with its paged optimizer state "
                f"and the limit is {format_size(self.limit_bytes)}"
            )

    def if_heaviest(
        self, examples: Sequence[Example], step: int, training: bool
    ) -> AbstractContextManager[None]:
        """A GPU's allocator sees everything for free.

        A CPU's meter is slow, so it is on only for a batch that is larger, in some respect, than
        each that it has measured.
        """
        trainer, known = self.trainer, len(self.heaviest)
        if trainer.device.counts_memory:
            return self.measuring()
        own_examples = trainer.parallelism.group.share(examples)
        for place, batch in enumerate(trainer.micro_batches(own_examples)):
            # Later batches meet the earlier ones' gradients, and later steps the optimizer's state.
            meets = [training, training and place > 0, step > 0]
            sizes = [sum(batch.lengths), max(batch.key_lengths), batch.n_trained, *map(int, meets)]
            held = len(batch.prefix or ())
            sizes += [sum(batch.key_lengths), held, held + sum(batch.lengths)]
            if not any(all(map(ge, old, sizes)) for old in self.heaviest):
                self.heaviest.append(sizes)
        return self.measuring() if len(self.heaviest) > known else nullcontext()

    def _held_tensors(self) -> Iterator[Tensor]:
        yield from resident_tensors(self.trainer.model)
        yield from self.trainer.loss.working_tensors
        for state in self.trainer.optimizer.state.values():
            yield from (value for value in state.values() if isinstance(value, Tensor))
