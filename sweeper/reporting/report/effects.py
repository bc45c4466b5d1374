"""What each knob cost and bought.

Its cost is measured if some trials differ in that knob and in nothing else that bears on it.
Otherwise it is estimated by a fit over all complete trials, if they can tell the knobs apart. A
loss is never estimated so, since the best rate differs from value to value.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np

from sweeper.core.knob import Value, short_value
from sweeper.core.knobs import KNOBS, RECIPE
from sweeper.core.measures import MEMORY, SPEED, Measure
from sweeper.reporting.report.loss_effects import loss_effect
from sweeper.study.study import Study
from sweeper.study.trial import Trial

_MOST_NAMED = 12
_MOST_LEVELS = 6  # A knob that took more values is judged by thirds.
# A smaller change than this is not clear. Nor is one within two standard errors of its measure.
_LEAST_CLEAR_CHANGE = {"speed": 0.01, "memory": 0.005}


@dataclass(frozen=True)
class Figure:
    """One knob's effect on one number."""

    text: str
    verdict: str  # better, worse or same
    evidence: str  # the trials that it rests on


@dataclass(frozen=True)
class Effect:
    """What one value of a knob does, against its first value."""

    knob: str
    value: str
    against: str
    figures: list[Figure]


def effects(study: Study) -> Iterator[Effect]:
    trials = study.complete
    levels = {knob: _levels(trials, knob) for knob in study.varied}
    evidence = [_Evidence(trials, levels, measure) for measure in (MEMORY, SPEED)]
    for knob, names in levels.items():
        reference, *others = [*dict.fromkeys(names.values())] or [""]
        if reference and not others and knob in study.searched:
            unknown = Figure("what another value does is not known", "same", "none has completed")
            yield Effect(knob, reference, "", [unknown])

        def level_of(trial: Trial, knob: str = knob) -> str | None:
            return levels[knob].get(trial.config.values()[knob])

        for level in others:
            figures = list(filter(None, (each.figure(knob, reference, level) for each in evidence)))
            if knob in RECIPE:
                figures.append(Figure(*loss_effect(study, knob, level_of, reference, level)))
            if figures:
                yield Effect(knob, level, reference, figures)


def _levels(trials: list[Trial], knob: str) -> dict[Value | None, str]:
    """The name of each value's level, the reference first."""
    taken = dict.fromkeys(trial.config.values()[knob] for trial in trials)
    values = [value for value in taken if value is not None]
    words = KNOBS[knob].words if knob in KNOBS else ()
    if any(isinstance(value, str | bool) for value in values):
        values.sort(key=lambda value: words.index(value) if value in words else len(words))
        return {value: short_value(value) for value in values}
    values.sort()
    size = 1 if len(values) <= _MOST_LEVELS else math.ceil(len(values) / 3)
    parts = (values[start : start + size] for start in range(0, len(values), size))
    return {
        value: " to ".join(dict.fromkeys(map(short_value, (part[0], part[-1]))))
        for part in parts
        for value in part
    }


class _Evidence:
    """What the trials say of speed, or of memory."""

    def __init__(
        self, trials: list[Trial], levels: dict[str, dict[Value | None, str]], measure: Measure
    ) -> None:
        self._measure, self._levels = measure, levels
        self._knobs = [
            k for k in levels if k not in KNOBS or measure.depends_on in KNOBS[k].affects
        ]
        # A shared number is no second measurement.
        self._own = [trial for trial in trials if trial.result.speed_from_trial is None]

    def figure(self, knob: str, reference: str, level: str) -> Figure | None:
        if knob not in self._knobs:
            return None
        pairs = sorted(self._pairs(knob, reference, level))
        change: float | None
        if pairs:  # The middle pair itself gives the figure, so that a reader can check it.
            change, ours, theirs = pairs[(len(pairs) - 1) // 2]
            evidence = f"#{ours} against #{theirs}"
            evidence += f", the middle of {len(pairs)} pairs" if len(pairs) > 1 else ""
        else:
            change = self._estimated(knob, level)
            named = ", ".join(f"#{trial.number}" for trial in self._own[:_MOST_NAMED])
            rest = f" and {len(self._own) - _MOST_NAMED} more" if self._own[_MOST_NAMED:] else ""
            evidence = f"an estimate, fitted to {named}{rest}"
        if change is None:
            return None
        noun, (less, more) = self._measure.noun, self._measure.changes
        error = median(
            self._measure.error_of(trial.result) / self._number(trial) for trial in self._own
        )
        noise = max(_LEAST_CLEAR_CHANGE[noun], 2 * math.sqrt(2 / max(1, len(pairs))) * error)
        if abs(change) < noise:
            return Figure(f"no clear change in {noun}", "same", evidence)
        share = abs(math.expm1(change))
        text = f"{share:.{0 if share >= 0.02 else 1}%} {more if change > 0 else less}"
        return Figure(text, "better" if change * self._measure.better > 0 else "worse", evidence)

    def _number(self, trial: Trial) -> float:
        return max(self._measure.of(trial.result), 1e-9)

    def _level(self, trial: Trial, knob: str) -> str | None:
        return self._levels[knob].get(trial.config.values()[knob])

    def _pairs(self, knob: str, reference: str, level: str) -> Iterator[tuple[float, int, int]]:
        """Each one's log ratio and its two trials. Of several at one level, the best counts."""
        groups: dict[object, dict[str | None, Trial]] = defaultdict(dict)
        for trial in sorted(self._own, key=lambda each: self._measure.badness(each.result)):
            others = tuple(trial.config.values()[name] for name in self._knobs if name != knob)
            groups[others].setdefault(self._level(trial, knob), trial)
        for group in groups.values():
            if reference in group and level in group:
                ours, theirs = group[level], group[reference]
                yield (
                    math.log(self._number(ours) / self._number(theirs)),
                    ours.number,
                    theirs.number,
                )

    def _estimated(self, knob: str, level: str) -> float | None:
        terms = [
            (name, other)
            for name in self._knobs
            for other in [*dict.fromkeys(self._levels[name].values())][1:]
        ]
        design = np.array(
            [
                [1, *(self._level(trial, name) == other for name, other in terms)]
                for trial in self._own
            ],
            dtype=float,
        )
        inverse, place = np.linalg.pinv(design), 1 + terms.index((knob, level))
        if not math.isclose((inverse @ design)[place, place], 1, abs_tol=1e-6):
            return None  # It always changed together with another knob.
        return float(inverse[place] @ np.log([self._number(trial) for trial in self._own]))
