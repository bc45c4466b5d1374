"""The values that a space allows each knob."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from sweeper.core.knob import Point, Value
from sweeper.core.knobs import KNOBS


@dataclass(frozen=True)
class Choice:
    """A list of values, or one fixed value."""

    values: tuple[Value, ...]

    def written(self) -> object:
        return list(self.values) if len(self.values) > 1 else self.values[0]

    def holds(self, value: Value) -> bool:
        return value in self.values


@dataclass(frozen=True)
class Range:
    """Every number from `low` to `high`. A search may follow its evidence past an open one."""

    low: float
    high: float
    log: bool
    whole: bool
    open: bool = False

    def written(self) -> object:
        ends = {"low": self.low, "high": self.high, "log": self.log}
        return ends | ({"open": True} if self.open else {})

    def holds(self, value: Value) -> bool:
        return not isinstance(value, str) and self.reach.low <= value <= self.reach.high

    @property
    def reach(self) -> "Range":
        """As far as a search may go."""
        if not self.open:
            return self
        if self.whole:
            return replace(self, high=self.high * _RANK_REACH, open=False)
        low, high = (float(f"{end:.6g}") for end in (self.low / _REACH, self.high * _REACH))
        return replace(self, low=low, high=high, open=False)


Domain = Choice | Range
_REACH, _RANK_REACH = 30, 4  # times past the ends of an open range
_MAY_BE_OPEN = ("learning_rate", "lora_rank")
_STEPS = 8  # in a continuous range, or in each of its factors of ten
STANDING_IN = (("auto",), ("r",), ("2r",))  # fixed values that come to others, trial by trial


def is_inside(point: Point, domains: Mapping[str, Domain]) -> bool:
    return all(domain.holds(point[name]) for name, domain in domains.items())


def ends(domain: Domain) -> tuple[Value, ...]:
    """Every value of a choice, or the two ends of a range."""
    return domain.values if isinstance(domain, Choice) else (domain.low, domain.high)


def landmarks(domain: Domain) -> tuple[Value, ...]:
    """As `ends`, with the powers of two inside a range of whole numbers."""
    if isinstance(domain, Choice) or not domain.whole:
        return ends(domain)
    inside = (2**n for n in range(17) if domain.low < 2**n < domain.high)
    return (domain.low, *inside, domain.high)


def steps(domain: Domain) -> Choice:
    """A range in a few steps, or trainings would be spent on telling 1.45e-3 from 1.5e-3."""
    domain = domain.reach if isinstance(domain, Range) else domain
    if isinstance(domain, Choice) or domain.whole:
        return Choice(landmarks(domain))
    decades = math.log10(domain.high / domain.low) if domain.log else 0
    parts = max(_STEPS, round(_STEPS * decades))
    inside = (float(f"{_along(domain, n / parts):.2g}") for n in range(1, parts))
    return Choice(tuple(sorted({domain.low, domain.high, *filter(domain.holds, inside)})))


def count(domain: Domain) -> float:
    return len(domain.values) if isinstance(domain, Choice) else domain.high - domain.low + 1


def draw(domains: Mapping[str, Domain], rng: random.Random) -> Point:
    return {name: _random_value(domain, rng) for name, domain in domains.items()}


def every_point(domains: Mapping[str, Domain], rng: random.Random) -> Iterator[Point]:
    """A continuous range gives one value. The knobs that reload the base change most slowly."""
    values: dict[str, Sequence[Value]] = {}
    for name in sorted(domains, key=lambda name: name != "model" and not KNOBS[name].reloads_base):
        if isinstance(domain := domains[name], Choice):
            values[name] = domain.values
        elif domain.whole:
            values[name] = range(int(domain.low), int(domain.high) + 1)
        else:
            values[name] = [_random_value(domain, rng)]
    return (dict(zip(values, each, strict=True)) for each in product(*values.values()))


def _random_value(domain: Domain, rng: random.Random) -> Value:
    if isinstance(domain, Choice):
        return rng.choice(domain.values)
    value = min(max(_along(domain, rng.random()), domain.low), domain.high)
    return round(value) if domain.whole else value


def _along(domain: Range, position: float) -> float:
    if domain.log:
        return domain.low * (domain.high / domain.low) ** position
    return domain.low + (domain.high - domain.low) * position


def parse_domain(name: str, written: object) -> Domain:
    """Raises a ValueError that completes "space.<name> ..."."""
    knob = KNOBS[name]
    if isinstance(written, dict):
        return _parse_range(name, written)
    listed = written if isinstance(written, list) else [written]
    if not listed or written is None:
        raise ValueError("is empty. Give it a value, or remove it.")
    values = tuple(dict.fromkeys(knob.check(value) for value in listed))
    bare = [str(v) for v in values if v not in knob.words and "," not in str(v)]
    if knob.free_text and len(bare) == len(values) > 1:
        raise ValueError(
            "is a list, which would try each module alone. To adapt them together, "
            f"write them with commas and no brackets: {','.join(bare)}"
        )
    return Choice(values)


def _parse_range(name: str, written: dict[str, object]) -> Domain:
    knob = KNOBS[name]
    if not knob.number:
        raise ValueError("is not a number, so it cannot be a range. List its values in brackets.")
    if not {"low", "high"} <= set(written) <= {"low", "high", "log", "open"}:
        found = ", ".join(map(str, written))
        raise ValueError(f"must have low, high and perhaps log, and has: {found}")
    low, high = knob.check(written["low"]), knob.check(written["high"])
    if isinstance(low, str) or isinstance(high, str) or low > high:
        raise ValueError(f"must run from a low number to a higher one, not from {low} to {high}")
    log = _flag(written, "log")
    is_open = _flag(written, "open")
    if is_open and not (log and name in _MAY_BE_OPEN):
        raise ValueError(f"has open: true, which needs log: true, and {' or '.join(_MAY_BE_OPEN)}")
    if log and low == 0:
        raise ValueError("has log: true, so low must be above 0")
    return Choice((low,)) if low == high else Range(low, high, log, knob.number is int, is_open)


def _flag(written: dict[str, object], key: str) -> bool:
    try:
        return bool(KNOBS["padding_free"].check(written.get(key, False)))
    except ValueError:
        raise ValueError(f"has {key}: {written[key]}, which must be true or false") from None


def searched(domains: Mapping[str, Domain]) -> dict[str, Domain]:
    """Those that leave a choice."""
    return {name: domain for name, domain in domains.items() if len(ends(domain)) > 1}
