"""What each knob cost and bought.

A figure is measured if some trials differ in that knob and in nothing else that bears on it.
Otherwise it is estimated by a fit over all complete trials, if they can tell the knobs apart.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

import numpy as np

from sweeper.knobs import KNOBS, Affects
from sweeper.reporting.stored import StoredStudy, StoredTrial
from sweeper.reporting.words import short_value

_MOST_LEVELS = 6  # A knob that took more values is judged by thirds.
_WORDS = {
    "peak_memory_bytes": ("memory", "less memory", "more memory"),
    "tokens_per_second": ("speed", "slower", "faster"),
    "loss": ("loss", "lower loss", "higher loss"),
}


@dataclass(frozen=True)
class Figure:
    text: str
    verdict: str  # better, worse or same
    pairs: int  # 0 for an estimate


@dataclass(frozen=True)
class Effect:
    knob: str
    value: str
    against: str
    figures: list[Figure]


def effects(study: StoredStudy) -> Iterator[Effect]:
    trials = [it for it in study.trials if it.numbers]
    levels = {knob: _levels(trials, knob) for knob in study.searched}
    columns = ("peak_memory_bytes", "tokens_per_second", study.manifest.loss_name)
    evidence = [_Evidence(trials, levels, column) for column in columns]
    for knob, names in levels.items():
        reference, *others = [*dict.fromkeys(names.values())] or [""]
        for level in others:
            if figures := [it for e in evidence if (it := e.figure(knob, reference, level))]:
                yield Effect(knob, level, reference, figures)


def _levels(trials: list[StoredTrial], knob: str) -> dict[Any, str]:
    """The name of each value's level, the reference first."""
    values: list[Any] = list({it.row[knob]: None for it in trials if it.row[knob] is not None})
    words = KNOBS[knob].words if knob in KNOBS else ()
    if any(isinstance(it, str | bool) for it in values):
        values.sort(key=lambda it: words.index(it) if it in words else len(words))
        return {it: short_value(it) for it in values}
    values.sort()
    size = 1 if len(values) <= _MOST_LEVELS else math.ceil(len(values) / 3)
    parts = (values[start : start + size] for start in range(0, len(values), size))
    return {
        value: " to ".join(dict.fromkeys(map(short_value, (part[0], part[-1]))))
        for part in parts
        for value in part
    }


class _Evidence:
    """What the trials say of one of the three numbers."""

    def __init__(
        self, trials: list[StoredTrial], levels: dict[str, dict[Any, str]], column: str
    ) -> None:
        self._column, self._levels = column, levels
        self._is_cost = column in _WORDS
        unrelated = Affects.LOSS if self._is_cost else Affects.COST
        self._knobs = [k for k in levels if k not in KNOBS or KNOBS[k].affects != unrelated]
        # A shared number is no second measurement.
        source = "speed_from_trial" if self._is_cost else "loss_from_trial"
        self._own = [it for it in trials if it.row[source] is None]

    def figure(self, knob: str, reference: str, level: str) -> Figure | None:
        if knob not in self._knobs:
            return None
        ratios = self._measured(knob, reference, level)
        change = median(ratios) if ratios else self._estimated(knob, level)
        if change is None:
            return None
        noun, less, more = _WORDS.get(self._column, _WORDS["loss"])
        noise = 0.005 if self._is_cost else 0.001
        if noun == "speed":
            errors = (it.numbers["tokens_per_second_error"] / self._number(it) for it in self._own)
            noise = max(0.01, 2 * math.sqrt(2 / max(1, len(ratios))) * median(errors))
        if abs(change) < noise:
            return Figure(f"no clear change in {noun}", "same", len(ratios))
        share = abs(math.expm1(change))
        text = f"{share:.{0 if share >= 0.02 else 1}%} {more if change > 0 else less}"
        return Figure(text, "better" if (change > 0) == (noun == "speed") else "worse", len(ratios))

    def _number(self, trial: StoredTrial) -> float:
        return max(trial.numbers[self._column], 1e-9)

    def _level(self, trial: StoredTrial, knob: str) -> str | None:
        return self._levels[knob].get(trial.row[knob])

    def _measured(self, knob: str, reference: str, level: str) -> list[float]:
        groups: dict[object, dict[str | None, list[float]]] = defaultdict(lambda: defaultdict(list))
        for trial in self._own:
            others = tuple(trial.row[name] for name in self._knobs if name != knob)
            groups[others][self._level(trial, knob)].append(math.log(self._number(trial)))
        pairs = (it for it in groups.values() if reference in it and level in it)
        return [fmean(it[level]) - fmean(it[reference]) for it in pairs]

    def _estimated(self, knob: str, level: str) -> float | None:
        terms = [
            (name, it)
            for name in self._knobs
            for it in [*dict.fromkeys(self._levels[name].values())][1:]
        ]
        design = np.array(
            [[1, *(self._level(trial, name) == it for name, it in terms)] for trial in self._own],
            dtype=float,
        )
        inverse, place = np.linalg.pinv(design), 1 + terms.index((knob, level))
        if not math.isclose((inverse @ design)[place, place], 1, abs_tol=1e-6):
            return None  # It always changed together with another knob.
        return float(inverse[place] @ np.log([self._number(it) for it in self._own]))
