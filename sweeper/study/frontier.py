"""The Pareto frontier: the results that no other beats in every objective."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from sweeper.core.measures import Measure
from sweeper.core.outcomes import Completed
from sweeper.study.trial import Trial


def undominated(results: Sequence[Completed], objectives: Sequence[Measure]) -> list[bool]:
    points = np.array([[each.badness(result) for each in objectives] for result in results])
    kept = np.ones(len(points), dtype=bool)
    for index, point in enumerate(points):
        if kept[index]:  # Whatever a beaten point beats, its conqueror beats too.
            kept &= ~((point <= points).all(1) & (point < points).any(1))
    return list(kept.tolist())


def frontier(trials: Sequence[Trial], objectives: Sequence[Measure]) -> list[Trial]:
    complete = [trial for trial in trials if trial.is_complete]
    return list(compress(complete, undominated([trial.result for trial in complete], objectives)))
