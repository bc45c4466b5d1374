"""How fast a CPU is just now, by the time that one fixed piece of work takes on it.

A GPU has no yardstick. Under a power cap a heavy trial slows the card's own clock, which the long
training will do too, so that must not be corrected away.
"""

import math
import time
from collections.abc import Callable
from statistics import mean, quantiles

import torch

CALM = 1.15  # A reading within this factor of the machine's best means that nothing disturbs it.


def _time_gated_layer() -> list[float]:
    """Seconds for each of a few repeats. Products and elementwise passes mix as in a step.

    Studies store these times, so a change to the work needs a new column for them.
    """
    x = torch.ones(256, 256)
    up = torch.ones(256, 768)
    down = torch.ones(768, 256)
    seconds = []
    for _ in range(13):
        start = time.perf_counter()
        wide = x @ up
        torch.nn.functional.silu(wide).mul_(wide).mm(down).add_(x)
        seconds.append(time.perf_counter() - start)
    return seconds[1:]


class Yardstick:
    """One lives as long as its worker, so it remembers the machine at its best."""

    def __init__(self, time_work: Callable[[], list[float]] = _time_gated_layer) -> None:
        self._time_work = time_work
        self.best_seconds = math.inf

    def read(self) -> float:
        repeats = self._time_work()
        # Some repeats escape a busy neighbour, so even then this comes near the machine's best.
        self.best_seconds = min(self.best_seconds, quantiles(repeats, method="inclusive")[0])
        return mean(repeats)
