"""What a knob did to the loss: each of its values at that value's own best learning rate."""

from collections import defaultdict
from collections.abc import Callable

from sweeper.core.knobs import RECIPE
from sweeper.reporting.gains import loss_difference
from sweeper.study.study import Study
from sweeper.study.trial import Trial

_SAME_RATE = 1.5  # times, within which two rates count as one
_RATE = "learning_rate"


def loss_effect(
    study: Study, knob: str, level_of: Callable[[Trial], str | None], reference: str, level: str
) -> tuple[str, str, str]:
    """The words, their verdict and their evidence. Nothing but the rate may differ besides."""
    loss = study.manifest.loss
    others = [name for name in study.varied if name in RECIPE and name not in (knob, _RATE)]
    if knob == "lora_rank" and study.manifest.space["space"]["lora_alpha"] in ("r", "2r"):
        others = [name for name in others if name != "lora_alpha"]
    groups: dict[object, dict[str | None, list[Trial]]] = defaultdict(lambda: defaultdict(list))
    for trial in sorted(study.losses.values(), key=lambda trial: loss.of(trial.result)):
        values = trial.config.values()
        groups[tuple(values[name] for name in others)][level_of(trial)].append(trial)
    both = [
        (own[level], own[reference]) for own in groups.values() if own[level] and own[reference]
    ]
    for ours, theirs in both:
        if knob == _RATE or (_is_tuned(ours, theirs[0]) and _is_tuned(theirs, ours[0])):
            text, sign = loss_difference(study, ours[0], theirs[0])
            evidence = f"#{ours[0].number} against #{theirs[0].number}"
            evidence += ", each at its best rate" if knob != _RATE and _RATE in study.varied else ""
            return text, {-1: "better", 0: "same", 1: "worse"}[sign], evidence
    why = "they were not tried at like rates" if both else "no two trials differ in this alone"
    return "its effect on the loss is not known", "same", why


def _is_tuned(trials: list[Trial], rival: Trial) -> bool:
    """Their best rate lies between two that were worse, or they have had the rival's."""
    best, *rest = (max(trial.config.learning_rate, 1e-12) for trial in trials)
    wanted = max(rival.config.learning_rate, 1e-12)
    has_had_it = any(1 / _SAME_RATE <= rate / wanted <= _SAME_RATE for rate in (best, *rest))
    return has_had_it or min(rest, default=best) < best < max(rest, default=best)
