"""Supervised training: the mean cross-entropy of the trained tokens."""

from collections.abc import Sequence

from torch import Tensor

from sweeper.data.example import Example
from sweeper.models.batch import Batch
from sweeper.training.tasks.task import Shares, Tallies, answer_shares


class Supervised:
    metrics: tuple[str, ...] = ("eval_loss", "token_accuracy", "exact_match")
    is_rehearsing = False

    def prepare(self, scored: object, trained: object, tally: object) -> None:
        pass

    def count(self, examples: Sequence[Example]) -> int:
        return sum(example.n_trained for example in examples)

    def loss(self, token_losses: Tensor, batch: Batch) -> Tensor:
        return token_losses  # They come summed.

    def shares(self, example: Example, tallies: Tallies) -> Shares:
        (own,) = tallies
        return {"eval_loss": (own.nats, own.count)} | answer_shares(own)
