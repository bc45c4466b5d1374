"""The Pareto frontier: the complete trials that no other beats in all three numbers."""

from collections.abc import Sequence

import numpy as np

from sweeper.record import Record
from sweeper.trial import Completed

Numbers = tuple[float, float, float]  # speed, memory, loss


def objectives(outcome: Completed, loss_name: str) -> Numbers:
    return outcome.tokens_per_second, outcome.peak_memory_bytes, getattr(outcome, loss_name)


def undominated(points: Sequence[Numbers]) -> list[bool]:
    costs = np.array(points).reshape(-1, 3) * [-1, 1, 1]
    kept = np.ones(len(costs), dtype=bool)
    for index, cost in enumerate(costs):
        if kept[index]:  # Whatever a beaten point beats, its conqueror beats too.
            kept &= ~((cost <= costs).all(1) & (cost < costs).any(1))
    return list(kept.tolist())


def frontier(records: Sequence[Record], loss_name: str) -> set[int]:
    """The numbers of the trials on it."""
    points = {
        it.number: objectives(it.outcome, loss_name)
        for it in records
        if isinstance(it.outcome, Completed)
    }
    return {n for n, kept in zip(points, undominated(list(points.values())), strict=True) if kept}
