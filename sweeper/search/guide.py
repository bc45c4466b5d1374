"""Order the candidates so that sharing pays.

Trainings go to the knobs that move the loss, each on the fastest settings that fit. Probes then
find the speed and memory trade-offs of the families that reach the frontier. Where both halves are
known, the trial costs nothing.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, product
from typing import Any

from sweeper.frontier import objectives, undominated
from sweeper.knobs import TrialConfig
from sweeper.record import Record
from sweeper.search.ledger import Ledger
from sweeper.search.sharing import (
    EXECUTION,
    FAMILY,
    Key,
    Known,
    cost_key,
    execution,
    family,
    loss_key,
    shares_loss,
)
from sweeper.spec.domains import Choice, Domain, Range, ends, landmarks
from sweeper.spec.rules import Point, Rules
from sweeper.trial import Completed, Stopped

_RATE_POSITIONS = (0.5, 0.85, 0.15)  # in the learning rate's range, for the first trainings
_PROBES_PER_TRAINING = 1.5
_WORTHWHILE_GAIN = 0.01  # of the loss
_DRAWS = 40
_RECOMPUTED = {False: 0.0, "selective": 0.5, True: 0.9, "offload": 1.0}


class Guide:
    def __init__(
        self,
        ledger: Ledger,
        domains: Mapping[str, Domain],
        rules: Rules,
        busy: Iterable[TrialConfig],
    ) -> None:
        self._ledger, self._domains, self._rules = ledger, domains, rules
        self._known = Known(ledger.records)
        stopped = [it.config for it in ledger.records if isinstance(it.outcome, Stopped)]
        self._trained = [*(it.config for it, _ in self._known.losses.values()), *stopped, *busy]
        self._best: dict[Key, tuple[Record, Completed]] = {}  # each family's lowest loss
        for pair in sorted(self._known.losses.values(), key=lambda pair: self._numbers(pair[1])[2]):
            self._best.setdefault(family(pair[0].config), pair)
        self._costs: dict[Key, list[tuple[Record, Completed]]] = defaultdict(list)
        for pair in self._known.costs.values():
            self._costs[family(pair[0].config)].append(pair)
        self._standing = self._judge_executions()

    def order(self, draws: Iterator[Point], trials_left: int) -> Iterator[Point]:
        """`draws` are the sampler's, and all of them come in the end."""
        free = self._free_cells()
        yield from (
            point for point, gain in free if gain > _WORTHWHILE_GAIN or len(free) >= trials_left
        )
        seen, drawn = {loss_key(config) for config in self._trained}, []
        # Probes of a family are wasted if another then beats it, so they wait for the opening,
        # unless that has already taken a third of the budget.
        if len(self._trained) >= trials_left / 2:
            yield from self._probes_if_due()
        for point in self._opening():
            yield from self._training(point, seen)
        yield from self._probes_if_due()
        for point in islice(draws, _DRAWS):
            drawn.append(point)
            yield from self._training(self._with_opening_values(point), seen)
        yield from (point for point, _ in free)
        yield from self._probes()
        yield from drawn
        yield from draws

    def _numbers(self, outcome: Completed) -> tuple[float, float, float]:
        return objectives(outcome, self._ledger.loss_name)

    def _free_cells(self) -> list[tuple[Point, float]]:
        """Each family's best loss at its other measured costs, if that would join the frontier."""
        recorded = {(cost_key(it.config), loss_key(it.config)) for it, _ in self._known.complete}
        lowest: dict[Key, float] = {}
        for record, outcome in self._known.complete:
            key = cost_key(record.config)
            lowest[key] = min(lowest.get(key, math.inf), self._numbers(outcome)[2])
        cells, numbers = [], []
        for key, (best, outcome) in self._best.items():
            loss = self._numbers(outcome)[2]
            for record, cost in self._costs[key] if shares_loss(best.config) else []:
                if (cost_key(record.config), loss_key(best.config)) not in recorded:
                    settings = {name: self._ledger.point(record)[name] for name in EXECUTION}
                    gain = 1 - loss / max(lowest[cost_key(record.config)], 1e-12)
                    cells.append((self._ledger.point(best) | settings, gain))
                    numbers.append((*self._numbers(cost)[:2], loss))
        if not cells:
            return []
        kept = undominated([*numbers, *(self._numbers(it) for _, it in self._known.complete)])
        return sorted(
            (it for it, keep in zip(cells, kept, strict=False) if keep), key=lambda it: -it[1]
        )

    def _probes_if_due(self) -> Iterator[Point]:
        probes = sum(it.loss_from_trial is not None for _, it in self._known.costs.values())
        if len(_RATE_POSITIONS) <= len(self._trained) > probes / _PROBES_PER_TRAINING:
            yield from self._probes()

    def _probes(self) -> Iterator[Point]:
        """Unmeasured settings of the frontier's families, the novel and quick ones first."""
        on_frontier = self._ledger.frontier()
        leading = {family(it.config) for it, _ in self._known.complete if it.number in on_frontier}
        scored = []
        for place, (key, (best, _)) in enumerate(self._best.items()):
            if key not in leading or not shares_loss(best.config):
                continue
            for point, config in self._executions(self._ledger.point(best)):
                if cost_key(config) not in self._known.costs:
                    others = (_distance(config, it.config) for it, _ in self._costs[key])
                    promise = self._standing.get(execution(config), 0) - _handicap(config)
                    promise -= _distance(config, best.config) / 2  # further from the fastest
                    scored.append((min([1.0, *others]) + promise - place / len(self._best), point))
        yield from (point for _, point in sorted(scored, key=lambda it: -it[0]))

    def _judge_executions(self) -> dict[Key, float]:
        """Settings that another beat in both speed and memory will likely lose in any family."""
        standing: dict[Key, float] = {}
        for pairs in self._costs.values():
            kept = undominated([(*self._numbers(it)[:2], 0) for _, it in pairs])
            for (record, _), keep in zip(pairs, kept, strict=True):
                key = execution(record.config)
                standing[key] = max(standing.get(key, -1), 0.25 if keep else -1)
        return standing

    def _opening(self) -> Iterator[Point]:
        """From the best trial: a spread of rates, then the other ends of each family knob."""
        if not self._best:
            return
        best = self._ledger.point(next(iter(self._best.values()))[0])
        if len(self._trained) < len(_RATE_POSITIONS):
            yield self._with_opening_values(best)
        # A value that only ran out of memory is tried again, on lighter settings.
        tried = (it for it in self._ledger.records if it.uses_budget and it.state != "oom")
        ran = [self._ledger.point(it) for it in tried]
        for name in FAMILY:
            values: Any = ends(self._domains[name])
            numeric = not any(isinstance(value, str) for value in values)
            for value in (min(values), max(values)) if numeric else values:
                if all(point[name] != value for point in ran):
                    yield best | {name: value}

    def _with_opening_values(self, point: Point) -> Point:
        if len(self._trained) >= len(_RATE_POSITIONS):
            return point
        position = _RATE_POSITIONS[len(self._trained)]
        # The smallest adapter trains soonest, and has the frontier's low-memory corner.
        rank = min(ends(self._domains["lora_rank"]))
        rate = _along(self._domains["learning_rate"], position)
        return {**point, "learning_rate": rate, "lora_rank": rank}

    def _training(self, point: Point, seen: set[Key]) -> Iterator[Point]:
        """If its loss is unknown, the point on each setting in turn, the likely fastest first."""
        options = self._executions(point)
        if not options or loss_key(options[0][1]) in seen:
            return
        if not shares_loss(options[0][1]):
            yield point  # Its loss will hold for these settings alone, so the sampler's stand.

        def haste(option: tuple[Point, TrialConfig]) -> tuple[float, ...]:
            config = option[1]
            measured = self._known.costs.get(cost_key(config))
            prior = -_handicap(config), -_RECOMPUTED[config.checkpointing], config.batch_size
            return measured[1].tokens_per_second if measured else 0, *prior

        yield from (point for point, _ in sorted(options, key=haste, reverse=True))

    def _executions(self, point: Point) -> list[tuple[Point, TrialConfig]]:
        every = product(*(landmarks(self._domains[name]) for name in EXECUTION))
        points = ({**point, **dict(zip(EXECUTION, values, strict=True))} for values in every)
        return [(it, config) for it in points if (config := self._rules.resolve(it))]


def _handicap(config: TrialConfig) -> float:
    """Settings that are seldom faster or smaller are tried last."""
    return sum([config.kernels == "none", not config.padding_free, config.attention == "eager"])


def _distance(a: TrialConfig, b: TrialConfig) -> float:
    batch = abs(math.log2(a.batch_size / b.batch_size)) / 3
    others = (
        (a.kernels != b.kernels) + (a.attention != b.attention) + (a.padding_free != b.padding_free)
    )
    return batch + abs(_RECOMPUTED[a.checkpointing] - _RECOMPUTED[b.checkpointing]) + others / 2


def _along(domain: Domain, position: float) -> Any:
    if isinstance(domain, Choice):
        return sorted(domain.values)[int(position * len(domain.values))]
    assert isinstance(domain, Range)
    if domain.log:
        return domain.low * (domain.high / domain.low) ** position
    return domain.low + (domain.high - domain.low) * position
