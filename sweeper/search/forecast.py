"""Which configurations are clearly too large, by predictions that measurements keep honest."""

from collections.abc import Sequence

from sweeper.knobs import TrialConfig
from sweeper.record import Record
from sweeper.search.sharing import cost_key
from sweeper.trial import Completed, OutOfMemory, PredictedOutOfMemory
from sweeper.units import format_size

_MARGIN = 0.02  # Anything nearer to the limit than this is really probed.


class Forecast:
    def __init__(self, records: Sequence[Record], limit_bytes: int) -> None:
        self._limit = limit_bytes
        ratios = [
            it.outcome.peak_memory_bytes / it.predicted_peak_memory_bytes
            for it in records
            if isinstance(it.outcome, Completed) and it.predicted_peak_memory_bytes
        ]
        # The kindest ratio seen, and kinder again by as much as the ratios disagree.
        self._ratio = min(ratios) ** 2 / max(ratios) if ratios else 1.0
        self._ran_out = {
            cost_key(it.config): it
            for it in records
            if isinstance(it.outcome, OutOfMemory) and not it.outcome.external
        }
        self.is_checked = bool(ratios or self._ran_out)

    def verdict(
        self, config: TrialConfig, predicted_bytes: int | None
    ) -> PredictedOutOfMemory | None:
        if twin := self._ran_out.get(cost_key(config)):
            return PredictedOutOfMemory(
                f"needs the same memory as trial {twin.number}, which ran out"
            )
        if predicted_bytes and predicted_bytes * self._ratio > self._limit * (1 + _MARGIN):
            needs, limit = format_size(predicted_bytes), format_size(self._limit)
            return PredictedOutOfMemory(f"would need {needs}, and the limit is {limit}")
        return None
