"""Meet a configuration's worst moment first, so that an oversized one ends in seconds."""

from dataclasses import replace
from itertools import cycle, islice

from sweeper.data.example import Example
from sweeper.data.prefixes import sharing_least
from sweeper.models.attention import takes_cudnn
from sweeper.models.batch import Batch
from sweeper.training.trainer import Trainer


def probe(trainer: Trainer, longest: list[Example], held_out: list[Example]) -> None:
    """Run the worst micro-batch, an optimizer step and the worst evaluation batch.

    The rate is zero, so the weights stay as they are. `trainer.reset()` clears the rest.
    """
    config = trainer.config
    trainer.on_phase("optimizer")
    trainer.create_optimizer_state()

    worst = sharing_least(list(islice(cycle(longest), config.batch_size)), among=longest)
    batch = trainer.batch(worst)
    for variant in _for_each_attention_kernel(trainer, batch):
        # Only under accumulation does a batch meet older gradients.
        if config.effective_batch_size <= config.batch_size:
            trainer.optimizer.zero_grad()
        with trainer.rehearsing():
            trainer.accumulate(variant, variant.n_trained)
    trainer.optimizer.zero_grad(set_to_none=False)  # Zero times an overflowed gradient is NaN.
    trainer.update()

    # Evaluating needs less than training on as many tokens, so only a larger batch is worth trying.
    if not held_out:
        return
    by_length = sorted(held_out, key=len, reverse=True)[: config.batch_size]
    scored = trainer.batch(sharing_least(by_length, among=held_out))
    most_trained = sorted(example.n_trained for example in held_out)[-config.batch_size :]
    longer = any(len(ours) > len(its) for ours, its in zip(by_length, worst, strict=False))
    if longer or sum(scored.lengths) > sum(batch.lengths) or sum(most_trained) > batch.n_trained:
        trainer.tally(scored)


def _for_each_attention_kernel(trainer: Trainer, worst: Batch) -> list[Batch]:
    """The worst batch, once for each attention kernel that a real step of its size can take.

    Where it goes to cuDNN, a batch that is a token shorter or that shares a prefix does not. Each
    kernel has a workspace of its own, so neither one's peak vouches for the other's.
    """
    variable_length = replace(worst, full_length=False)
    if trainer.shares_prefixes:
        variable_length = variable_length.as_if_shared()
    if takes_cudnn(worst, trainer.config, trainer.device):
        return [variable_length, worst]
    return [variable_length]
