"""The peak memory of a long training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from sweeper.data.example import Example
from sweeper.finetune.journal import Journal
from sweeper.training.meter import StorageMeter, cuda_bytes, resident_tensors
from sweeper.training.optimizers import paged_bytes
from sweeper.training.trainer import Trainer


@contextmanager
def metered(
    trainer: Trainer, journal: Journal, examples: Sequence[Example], training: bool
) -> Iterator[None]:
    """A GPU's allocator sees everything. A CPU's meter is slow, so it sees only record batches."""
    if trainer.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        yield
        peak = cuda_bytes("peak") + paged_bytes(trainer.optimizer)
    elif _sets_record(trainer, journal, examples, training):
        states = (it for state in trainer.optimizer.state.values() for it in state.values())
        resident = [*resident_tensors(trainer.model), *trainer.loss.working_tensors, *states]
        with StorageMeter(resident) as meter:
            yield
        peak = meter.peak_bytes
    else:
        yield
        peak = 0
    journal.peak_memory_bytes = max(journal.peak_memory_bytes, peak)


def _sets_record(
    trainer: Trainer, journal: Journal, examples: Sequence[Example], training: bool
) -> bool:
    """Is some batch larger, in some respect, than each that was metered before?"""
    found = False
    for place, batch in enumerate(trainer.micro_batches(examples)):
        sizes = [sum(batch.lengths), max(batch.lengths), batch.n_trained]
        # Later batches meet the earlier ones' gradients, and later steps the optimizer's state.
        sizes += [training, training and place > 0, journal.step > 0]
        if not any(all(map(int.__ge__, old, sizes)) for old in journal.heaviest):
            journal.heaviest.append([int(size) for size in sizes])
            found = True
    return found
