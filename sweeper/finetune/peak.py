"""The peak memory of a long training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sweeper.data.example import Example
from sweeper.finetune.journal import Journal
from sweeper.training import memory
from sweeper.training.trainer import Trainer


@contextmanager
def metered(
    trainer: Trainer, journal: Journal, examples: Sequence[Example], training: bool
) -> Iterator[None]:
    """A GPU's allocator sees everything. A CPU's meter is slow, so it sees only record batches."""
    if not (trainer.device.counts_memory or _sets_record(trainer, journal, examples, training)):
        yield
        return
    with memory.metered(trainer) as meter:
        yield
    journal.peak_memory_bytes = max(journal.peak_memory_bytes, meter.peak_bytes)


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
