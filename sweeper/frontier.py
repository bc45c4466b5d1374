"""The Pareto frontier: the complete trials that no other beats in all three numbers."""

from collections.abc import Sequence

import numpy as np

from sweeper.record import Record
from sweeper.trial import Completed


def objectives(outcome: Completed) -> tuple[float, float, float]:
    return outcome.tokens_per_second, outcome.peak_memory_bytes, outcome.eval_loss


def frontier(records: Sequence[Record]) -> set[int]:
    """The numbers of the trials on it."""
    points = {
        it.number: objectives(it.outcome) for it in records if isinstance(it.outcome, Completed)
    }
    costs = np.array(list(points.values())).reshape(-1, 3) * [-1, 1, 1]
    return {
        number
        for number, cost in zip(points, costs, strict=True)
        if not ((costs <= cost).all(1) & (costs < cost).any(1)).any()
    }
