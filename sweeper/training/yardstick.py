"""How fast the machine is just now, by the time that one fixed piece of work takes on it."""

import math
import time
from collections.abc import Callable
from statistics import mean, quantiles

from sweeper.devices.backend import Backend

CALM = 1.15  # A reading within this factor of the machine's best means that nothing disturbs it.
_PAUSE_SECONDS = 0.05


class Yardstick:
    """One lives as long as its worker, so it remembers the machine at its best."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.best_seconds = math.inf
        self._patience = 1.0

    def read(self) -> float:
        repeats = self._backend.yardstick()
        # Some repeats escape a busy neighbour, so even then this comes near the machine's best.
        self.best_seconds = min(self.best_seconds, quantiles(repeats, method="inclusive")[0])
        return mean(repeats)

    def wait_for_calm(self, seconds: float, report_alive: Callable[[], None]) -> float:
        """The first calm reading, or the last one that there was time for.

        A machine may stay slow for good, so each wait in vain halves the next.
        """
        deadline = time.monotonic() + seconds * self._patience
        while (reading := self.read()) > CALM * self.best_seconds:
            if time.monotonic() >= deadline:
                self._patience /= 2
                return reading
            report_alive()
            time.sleep(_PAUSE_SECONDS)
        self._patience = 1.0
        return reading
