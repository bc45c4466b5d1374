"""Where a pick may not be the best, because the space or the search ends beside it."""

import math
from collections.abc import Iterator
from dataclasses import replace

from sweeper.core.knob import Point, short_value
from sweeper.core.knobs import KNOBS
from sweeper.results.pick import Pick
from sweeper.results.study import Study
from sweeper.results.trial import Trial
from sweeper.spec.domains import Choice, Domain, Range, ends

_EDGE = 0.1  # of a range
_NOTABLE_LOSS = 0.01


def cautions(study: Study, picks: list[Trial]) -> Iterator[str]:
    edges: dict[str, list[str]] = {}
    for trial in picks:
        for text in at_the_edge(study, trial):
            edges.setdefault(text, []).append(str(trial.number))
    for text, numbers in edges.items():
        yield f"{'Trials' if len(numbers) > 1 else 'Trial'} {', '.join(numbers)}: {text}"
    # Under a goal, leaving values untried is how the search saves its work.
    if not study.manifest.goal and (untried := list(_untried(study))):
        yield f"No trial has tried {'; '.join(untried)}. More trials may find a better pick."


def loss_given_up(study: Study, pick: Pick) -> Iterator[str]:
    """A balanced pick trades loss for speed and memory, which the user may not need."""
    is_balanced = pick.prefer == "balanced" or not (pick.prefer or study.manifest.goal)
    if pick.trial is not None or not is_balanced or not study.frontier:
        return
    chosen, lowest, loss = (
        pick.of(study),
        replace(pick, prefer="loss").of(study),
        study.manifest.loss,
    )
    if (share := loss.of(chosen.result) / max(loss.of(lowest.result), 1e-9) - 1) > _NOTABLE_LOSS:
        yield (
            f"The balanced pick, trial {chosen.number}, has {share:.1%} more loss than trial "
            f"{lowest.number}, which `--prefer loss` picks. To search for the best result of your "
            "real training, add `goal: {}` to the space."
        )


def _untried(study: Study) -> Iterator[str]:
    for name, domain in study.searched.items():
        # The tables show `auto` and `2r` as what they came to, so those cannot be looked up.
        if isinstance(domain, Choice) and not {"auto", "r", "2r"} & set(domain.values):
            tried = {trial.config.values()[name] for trial in study.trials}
            if left := [short_value(value) for value in domain.values if value not in tried]:
                yield f"{name} {' or '.join(left)}"


def at_the_edge(study: Study, trial: Trial) -> Iterator[str]:
    values: Point = trial.config.values()
    for name, domain in study.searched.items():
        value = values[name]
        if name not in KNOBS or value is None or not _is_scale(name, domain):
            continue
        place = _place(value, domain)
        least = 1 if KNOBS[name].number is int else 0
        most = trial.config.effective_batch_size if name == "batch_size" else math.inf
        if (place <= _EDGE and value > least) or (place >= 1 - _EDGE and value < most):
            end, beyond = ("bottom", "lower") if place < 0.5 else ("top", "higher")
            yield (
                f"{name} {short_value(value)} is at the {end} of its range, "
                f"so a {beyond} one may do better."
            )


def _is_scale(name: str, domain: Domain) -> bool:
    """Of two values either is an edge, which says something only of the learning rate."""
    numeric = KNOBS[name].number and not any(isinstance(value, str) for value in ends(domain))
    two = isinstance(domain, Choice) and len(domain.values) == 2
    return bool(numeric) and (name == "learning_rate" or not two)


def _place(value: float, domain: Domain) -> float:
    if isinstance(domain, Range):
        scale = math.log if domain.log else float
        return (scale(value) - scale(domain.low)) / (scale(domain.high) - scale(domain.low))
    values = sorted(map(float, domain.values))
    return 0 if value <= values[0] else 1 if value >= values[-1] else 0.5
