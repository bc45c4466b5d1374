"""Which configurations are clearly too large, by predictions that measurements keep honest."""

from collections.abc import Sequence

from sweeper.core.knobs import TrialConfig
from sweeper.core.outcomes import Completed, OutOfMemory, PredictedOutOfMemory
from sweeper.core.sharing import cost_key, needs_as_much_memory
from sweeper.core.units import format_size
from sweeper.study.trial import Trial

_MARGIN = 0.02  # Anything nearer to the limit than this is really probed.


class MemoryForecast:
    """Scales each prediction by the ratios of measured to predicted peaks so far.

    It takes the lowest ratio, and lowers that again by as much as the ratios disagree. A
    configuration is ruled out if it is then still more than `_MARGIN` over the limit.
    """

    def __init__(self, trials: Sequence[Trial], limit_bytes: int) -> None:
        self._limit = limit_bytes
        ratios = [
            trial.outcome.peak_memory_bytes / trial.predicted_peak_memory_bytes
            for trial in trials
            if isinstance(trial.outcome, Completed) and trial.predicted_peak_memory_bytes
        ]
        self._ratio = min(ratios) ** 2 / max(ratios) if ratios else 1.0
        self._ran_out = [
            trial
            for trial in trials
            if isinstance(trial.outcome, OutOfMemory) and not trial.outcome.external
        ]
        self.is_checked = bool(ratios or self._ran_out)

    def verdict(
        self, config: TrialConfig, predicted_bytes: int | None
    ) -> PredictedOutOfMemory | None:
        for trial in self._ran_out:
            if needs_as_much_memory(config, trial.config):
                is_same = cost_key(config) == cost_key(trial.config)
                amount = "the same memory" if is_same else "no less memory"
                than = f"{'as' if is_same else 'than'} trial {trial.number}"
                return PredictedOutOfMemory(f"needs {amount} {than}, which ran out")
        if predicted_bytes and predicted_bytes * self._ratio > self._limit * (1 + _MARGIN):
            needs, limit = format_size(predicted_bytes), format_size(self._limit)
            return PredictedOutOfMemory(f"would need {needs}, and the limit is {limit}")
        return None
