"""What a kind of training has to say."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from sweeper.core.evaluations import Evaluation
from sweeper.data.example import Example
from sweeper.models.batch import Batch


@dataclass(frozen=True)
class Tally:
    """Of one sequence's trained tokens."""

    nats: float
    hits: int  # those that were the model's likeliest
    count: int


Tallies = tuple[Tally, ...]  # of an example's sequences
TallyExamples = Callable[[Sequence[Example]], list[Tallies]]
# For each metric: the numerator and the denominator that one example adds to it.
Shares = dict[str, tuple[float, float]]


@dataclass(frozen=True)
class Score:
    """Of some held-out examples."""

    metrics: dict[str, float]
    total_nats: float
    examples: list[Shares] = field(default_factory=list)  # only this process's

    @property
    def loss(self) -> float:
        return self.metrics["eval_loss"]

    def at(self, step: int) -> Evaluation:
        return {"step": step, **self.metrics}


class Task(Protocol):
    metrics: tuple[str, ...]
    is_rehearsing: bool  # Only speed and memory count, so the loss may be any number.

    def prepare(
        self, scored: Iterable[Example], trained: Iterable[Example], tally: TallyExamples
    ) -> None:
        """Learn from the untrained model whatever the losses of these examples will need."""

    def count(self, examples: Sequence[Example]) -> int:
        """What the summed loss of these examples is divided by."""

    def loss(self, token_losses: Tensor, batch: Batch) -> Tensor:
        """The batch's summed loss."""

    def shares(self, example: Example, tallies: Tallies) -> Shares: ...


def answer_shares(answer: Tally) -> Shares:
    exact = float(answer.hits == answer.count)
    return {"token_accuracy": (answer.hits, answer.count), "exact_match": (exact, 1)}
