"""What is known of a recipe's executions: which are measured, too large, or beaten."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product

from sweeper.core.knob import Point
from sweeper.core.knobs import EXECUTION, KNOBS, TrialConfig
from sweeper.core.measures import MEMORY, SPEED
from sweeper.core.outcomes import OutOfMemory, PredictedOutOfMemory
from sweeper.core.sharing import Key, cost_key, needs_as_much_memory
from sweeper.core.units import format_size
from sweeper.search.setup import Setup
from sweeper.spec.domains import landmarks
from sweeper.study.study import Study, undominated
from sweeper.study.trial import Trial

PredictPeak = Callable[[TrialConfig], int | None]
_MARGIN = 0.02  # A prediction that is nearer to the limit than this is really probed.


class Executions:
    """It plans trials: each is a `Trial` that has no number yet."""

    def __init__(self, setup: Setup, predict: PredictPeak) -> None:
        self._setup = setup
        self._predict = predict
        self._predicted: dict[Key, int | None] = {}  # by `cost_key`
        self._choices = list(product(*(landmarks(setup.spec.domains[k]) for k in EXECUTION)))

    def exactly(self, point: Point) -> Trial | None:
        """None if the rules do not allow it."""
        config = self._setup.rules.resolve(point)
        fraction = self._setup.manifest.first_fraction
        return Trial(-1, config, fraction=fraction, point=dict(point)) if config else None

    def of(self, point: Point) -> list[Trial]:
        """The point's recipe under each execution, the likely fastest first."""
        points = ({**point, **dict(zip(EXECUTION, each, strict=True))} for each in self._choices)
        distinct = {trial.config: trial for trial in filter(None, map(self.exactly, points))}
        return sorted(distinct.values(), key=lambda trial: _slowness(trial.config))

    def leanest(self, point: Point) -> TrialConfig | None:
        def bulk(config: TrialConfig) -> tuple[bool, bool, int]:
            keeps_activations = config.checkpointing in (False, "selective")
            return config.kernels == "none", keeps_activations, config.batch_size

        return min((trial.config for trial in self.of(point)), key=bulk, default=None)

    def judged(self, study: Study, trial: Trial) -> Trial:
        """With its predicted peak. If it is clearly too large, its outcome says so."""
        config = trial.config
        if measured := study.costs.get(cost_key(config)):
            return replace(trial, predicted_peak_memory_bytes=measured.predicted_peak_memory_bytes)
        for other in study.too_large:
            if isinstance(other.outcome, OutOfMemory) and needs_as_much_memory(
                config, other.config
            ):
                reason = f"needs no less memory than trial {other.number}, which ran out"
                return replace(trial, outcome=PredictedOutOfMemory(reason))
        predicted = self.predicted_bytes(config)
        trial = replace(trial, predicted_peak_memory_bytes=predicted)
        limit = study.manifest.memory_limit_bytes
        if predicted and predicted * _least_ratio(study) > limit * (1 + _MARGIN):
            reason = f"would need {format_size(predicted)}, and the limit is {format_size(limit)}"
            return replace(trial, outcome=PredictedOutOfMemory(reason))
        return trial

    def predicted_bytes(self, config: TrialConfig) -> int | None:
        key = cost_key(config)
        if key not in self._predicted and self._setup.spec.search.predict_memory:
            self._predicted[key] = self._predict(config)
        return self._predicted.get(key)

    def unmeasured(self, study: Study, point: Point) -> list[Trial]:
        """Those that have no cost and might be worth one: the fastest, the leanest, the rest."""
        options = self.of(point)
        beaten = _beaten_at_another_rank(study, options)
        known = study.costs.keys() | {cost_key(trial.config) for trial in study.too_large}
        left = [t for t in options if cost_key(t.config) not in known and t.config not in beaten]
        return [*left[:1], *reversed(left[1:])]


def _beaten_at_another_rank(study: Study, options: list[Trial]) -> set[TrialConfig]:
    """The rank adds about the same to every execution, so it leaves their order alone."""
    beaten: set[TrialConfig] = set()
    for rank in {trial.config.lora_rank for trial in study.costs.values()}:
        keys = {t.config: cost_key(replace(t.config, lora_rank=rank)) for t in options}
        measured = {own: study.costs[key].result for own, key in keys.items() if key in study.costs}
        kept = undominated(list(measured.values()), [SPEED, MEMORY])
        others = (own for own, is_kept in zip(measured, kept, strict=True) if not is_kept)
        beaten.update(others)
    return beaten


def _least_ratio(study: Study) -> float:
    """Of measured to predicted peaks, lowered again by as much as the ratios disagree."""
    predicted = ((t.result, t.predicted_peak_memory_bytes) for t in study.costs.values())
    ratios = [result.peak_memory_bytes / size for result, size in predicted if size]
    return min(ratios) ** 2 / max(ratios) if ratios else 1


def _slowness(config: TrialConfig) -> tuple[float, ...]:
    """Recomputing costs more than a smaller batch."""
    values = [(KNOBS[name], getattr(config, name)) for name in reversed(EXECUTION)]
    last_resorts = sum(value in knob.last_resorts for knob, value in values)
    return last_resorts, *(knob.slowness(value) for knob, value in values if knob.slowness)
