"""Order the candidates so that sharing pays.

Trainings go to the knobs that move the loss, each on the fastest settings that fit. Probes then
find the speed and memory trade-offs of the families that reach the frontier. Where both halves are
known, the trial costs nothing.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import compress, islice, product

from sweeper.core.knob import Point, Value
from sweeper.core.knobs import KNOBS, TrialConfig
from sweeper.core.measures import MEMORY, SPEED
from sweeper.core.outcomes import Completed
from sweeper.core.sharing import (
    EXECUTION,
    FAMILY,
    Key,
    cost_key,
    execution,
    family,
    loss_key,
    shares_loss,
)
from sweeper.search.measured import Measured
from sweeper.search.store import StudyStore
from sweeper.spec.domains import Choice, Domain, ends, landmarks
from sweeper.spec.rules import Rules
from sweeper.study.frontier import frontier, undominated
from sweeper.study.trial import Trial

_OPENING_RATES = (0.5, 0.85, 0.15)  # places in the learning rate's range, for the first trainings
_PROBES_PER_TRAINING = 1.5
_WORTHWHILE_GAIN = 0.01  # of the loss, for a trial that costs nothing to be worth its row at once
_DRAWS = 40  # from the sampler, in which to look for a new training
# A probe's promise is its distance from the measured ones, up to 1, with these added.
_WON_ELSEWHERE, _LOST_ELSEWHERE = 0.25, -1  # if its settings were measured in another family
_PER_DISTANCE_FROM_BEST = -0.5  # The best trial ran on the settings that are likely fastest.
_UNLIKE_VALUES = 0.5  # the distance between two values of a knob that has no scale of thrift


class TrialOrder:
    """The order of candidates for one choice of a trial. `busy` are those that are running."""

    def __init__(
        self,
        store: StudyStore,
        domains: Mapping[str, Domain],
        rules: Rules,
        busy: Iterable[TrialConfig],
    ) -> None:
        self._store, self._domains, self._rules = store, domains, rules
        self._measured, self._loss = Measured(store.trials), store.manifest.loss
        trained = self._measured.losses.values()
        stopped = [trial for trial in store.trials if trial.state == "stopped"]
        self._trained = [*(trial.config for trial in (*trained, *stopped)), *busy]
        self._best: dict[Key, Trial] = {}  # each family's lowest loss, the lowest of all first
        for trial in sorted(trained, key=lambda trial: self._loss.of(trial.result)):
            self._best.setdefault(family(trial.config), trial)
        self._costs: dict[Key, list[Trial]] = defaultdict(list)  # by family
        for trial in self._measured.costs.values():
            self._costs[family(trial.config)].append(trial)

    def order(self, draws: Iterator[Point], trials_left: int) -> Iterator[Point]:
        """`draws` are the sampler's, and all of them come in the end."""
        free = self.free_trials()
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
        yield from self.probes()
        yield from drawn
        yield from draws

    def free_trials(self) -> list[tuple[Point, float]]:
        """Each family's best loss at its other measured costs, if that would join the frontier.

        Each comes with the share by which it lowers the loss at that cost, the largest first.
        """
        complete = self._measured.complete
        recorded = {(cost_key(trial.config), loss_key(trial.config)) for trial in complete}
        lowest: dict[Key, float] = defaultdict(lambda: math.inf)
        for trial in complete:
            key = cost_key(trial.config)
            lowest[key] = min(lowest[key], self._loss.of(trial.result))
        offers: list[tuple[Point, float]] = []
        results = []
        for key, best in self._best.items():
            for probed in self._costs[key] if shares_loss(best.config) else []:
                if (cost_key(probed.config), loss_key(best.config)) not in recorded:
                    settings = {name: self._store.point(probed)[name] for name in EXECUTION}
                    gain = 1 - self._loss.of(best.result) / max(
                        lowest[cost_key(probed.config)], 1e-12
                    )
                    offers.append((self._store.point(best) | settings, gain))
                    results.append(Completed.of(probed.result.cost(0), best.result.loss(0)))
        results += [trial.result for trial in complete] if offers else []
        joining = compress(offers, undominated(results, self._store.manifest.objectives))
        return sorted(joining, key=lambda offer: -offer[1])

    def _probes_if_due(self) -> Iterator[Point]:
        probes = sum(
            trial.result.loss_from_trial is not None for trial in self._measured.costs.values()
        )
        has_tried_the_rates = len(self._trained) >= len(_OPENING_RATES)
        if has_tried_the_rates and probes < _PROBES_PER_TRAINING * len(self._trained):
            yield from self.probes()

    def probes(self) -> Iterator[Point]:
        """Unmeasured settings of the frontier's families, the most promising first."""
        leading = {family(trial.config) for trial in self._store.snapshot().frontier}
        standing, scored = self._standing_of_executions(), []
        for place, (key, best) in enumerate(self._best.items()):
            if key not in leading or not shares_loss(best.config):
                continue
            for point, config in self.executions(self._store.point(best)):
                if cost_key(config) not in self._measured.costs:
                    novelty = min(
                        [1.0, *(_distance(config, trial.config) for trial in self._costs[key])]
                    )
                    promise = standing.get(execution(config), 0) - _last_resorts(config)
                    promise += _PER_DISTANCE_FROM_BEST * _distance(config, best.config)
                    scored.append((novelty + promise - place / len(self._best), point))
        yield from (point for _, point in sorted(scored, key=lambda pair: -pair[0]))

    def _standing_of_executions(self) -> dict[Key, float]:
        """Settings that another beat in both speed and memory will likely lose in any family."""
        standing: dict[Key, float] = {}
        for trials in self._costs.values():
            unbeaten = {trial.number for trial in frontier(trials, [SPEED, MEMORY])}
            for trial in trials:
                if trial.number in unbeaten:
                    standing[execution(trial.config)] = _WON_ELSEWHERE
                standing.setdefault(execution(trial.config), _LOST_ELSEWHERE)
        return standing

    def _opening(self) -> Iterator[Point]:
        """From the best trial: a spread of rates, then the other ends of each family knob."""
        if not self._best:
            return
        best = self._store.point(next(iter(self._best.values())))
        if len(self._trained) < len(_OPENING_RATES):
            yield self._with_opening_values(best)
        # A value that only ran out of memory is tried again, on lighter settings.
        tried = (
            trial for trial in self._store.trials if trial.uses_budget and trial.state != "oom"
        )
        ran = [self._store.point(trial) for trial in tried]
        for name in FAMILY:
            values = ends(self._domains[name])
            numeric = not any(isinstance(value, str) for value in values)
            for value in (min(values), max(values)) if numeric else values:
                if all(point[name] != value for point in ran):
                    yield best | {name: value}

    def _with_opening_values(self, point: Point) -> Point:
        if len(self._trained) >= len(_OPENING_RATES):
            return point
        rate = _along(self._domains["learning_rate"], _OPENING_RATES[len(self._trained)])
        # The smallest adapter trains soonest, and has the frontier's low-memory corner.
        return {**point, "learning_rate": rate, "lora_rank": min(ends(self._domains["lora_rank"]))}

    def _training(self, point: Point, seen: set[Key]) -> Iterator[Point]:
        """If its loss is unknown, the point on each setting in turn, the likely fastest first."""
        options = self.executions(point)
        if not options or loss_key(options[0][1]) in seen:
            return
        if not shares_loss(options[0][1]):
            yield point  # Its loss will hold for one setting alone, so it keeps the sampler's.
        yield from self.fastest_first(point)

    def fastest_first(self, point: Point) -> list[Point]:
        """The point under each choice of the knobs that change only speed and memory."""

        def speed_rank(option: tuple[Point, TrialConfig]) -> tuple[float, ...]:
            """By measured speed. Failing that, recomputing costs more than a smaller batch."""
            config = option[1]
            probed = self._measured.costs.get(cost_key(config))
            thrifts = [_thrift(config, name) for name in reversed(EXECUTION)]
            return SPEED.badness(probed.result) if probed else 0, _last_resorts(config), *thrifts

        return [point for point, _ in sorted(self.executions(point), key=speed_rank)]

    def executions(self, point: Point) -> list[tuple[Point, TrialConfig]]:
        every = product(*(landmarks(self._domains[name]) for name in EXECUTION))
        points = ({**point, **dict(zip(EXECUTION, values, strict=True))} for values in every)
        return [(each, config) for each in points if (config := self._rules.resolve(each))]


def _last_resorts(config: TrialConfig) -> int:
    return sum(getattr(config, name) in KNOBS[name].last_resorts for name in EXECUTION)


def _thrift(config: TrialConfig, name: str) -> float:
    scale = KNOBS[name].thrift
    return scale(getattr(config, name)) if scale else 0


def _distance(a: TrialConfig, b: TrialConfig) -> float:
    unlike = [name for name in EXECUTION if getattr(a, name) != getattr(b, name)]
    return sum(abs(_thrift(a, name) - _thrift(b, name)) or _UNLIKE_VALUES for name in unlike)


def _along(domain: Domain, position: float) -> Value:
    if isinstance(domain, Choice):
        return sorted(domain.values)[int(position * len(domain.values))]
    if domain.log:
        return domain.low * (domain.high / domain.low) ** position
    return domain.low + (domain.high - domain.low) * position
