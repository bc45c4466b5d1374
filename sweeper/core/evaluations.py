"""When a full-length training is evaluated, and which of its evaluations is the best."""

import math
from collections.abc import Sequence

Evaluation = dict[str, float]  # the step, and each metric by name

_MOST_EVALUATIONS = 10
_TRAINED_PER_SCORED = 4  # examples at least, so that evaluating takes under a tenth of the time
_CLEARLY = 2  # standard errors by which a share of right answers must differ to overrule the loss
_COLLAPSE, _LEAST_COLLAPSE = 1.5, 0.25  # times the untrained loss, and nats above it


def is_due(step: int, steps: int, scored: int, step_size: int) -> bool:
    """`scored` and `step_size` count examples."""
    interval = math.ceil(max(steps / _MOST_EVALUATIONS, _TRAINED_PER_SCORED * scored / step_size))
    return step == steps or step % interval == 0


def best_of(evaluations: Sequence[Evaluation], metric: str, scored: int) -> Evaluation:
    """The lowest loss after any step, unless the goal's metric is clearly higher at another."""
    trained = [each for each in evaluations if each["step"]]
    best = min(trained, key=lambda each: _or_infinity(each["eval_loss"]))
    if metric in ("eval_loss", "score") or any(metric not in each for each in trained):
        return best
    highest = max(trained, key=lambda each: each[metric])
    error = math.sqrt(highest[metric] * (1 - highest[metric]) / scored)
    return highest if highest[metric] - best[metric] > _CLEARLY * error else best


def _or_infinity(loss: float) -> float:
    return loss if math.isfinite(loss) else math.inf


def collapse_warning(before: float | None, after: float | None) -> str | None:
    """Preference training can win by making both answers unlikely. These are `chosen_loss`."""
    if before is None or after is None or after < max(_COLLAPSE * before, before + _LEAST_COLLAPSE):
        return None
    return (
        f"the chosen answers have become far less likely: their loss per token rose from "
        f"{before:.2f} to {after:.2f}. Try a lower learning_rate or a higher dpo_beta."
    )
