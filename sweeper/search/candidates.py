"""The settings that the sampler ranks: those tried, their neighbours, and others from all over."""

import math
import random
from itertools import islice

from sweeper.core.files import Json
from sweeper.core.knob import Point
from sweeper.core.knobs import TrialConfig
from sweeper.core.sharing import SETTING, Key, setting
from sweeper.search.execution import Executions
from sweeper.spec.domains import Choice, Range, draw, ends, every_point, is_inside, steps
from sweeper.spec.schema import Spec
from sweeper.study import prior
from sweeper.study.forecast import Forecast
from sweeper.study.study import Study

CANDIDATES = 200  # new settings that are drawn at a time
_STRIDES = {"learning_rate": 3.2, "lora_rank": 2}  # times the best's value, past an open range


def candidates(
    spec: Spec, study: Study, executions: Executions, rng: random.Random
) -> dict[Key, tuple[Point, TrialConfig]]:
    """Among equal forecasts the sampler takes the first, so the prior's guess comes early."""
    grid = {name: steps(domain) for name, domain in spec.domains.items()}
    allowed = {name: spec.domains[name] for name in SETTING}
    grid |= {name: Choice(grid[name].values[:1]) for name in grid.keys() - allowed}
    loss = study.manifest.loss
    best = min(study.complete, key=lambda trial: loss.of(trial.result), default=None)

    def around(point: Json) -> list[Point]:
        return [point, *(point | {name: value} for name in SETTING for value in ends(grid[name]))]

    points: list[Point] = [trial.point for trial in study.complete]
    others = list(islice(every_point(grid, rng), len(points) + CANDIDATES))
    if spec.search.sampler != "grid":
        if math.prod(len(ends(domain)) for domain in grid.values()) > CANDIDATES:
            others = [draw(grid, rng) for _ in range(CANDIDATES)]
            others += around(best.point) if best else []
        rng.shuffle(others)
    if spec.goal and spec.search.is_guided:
        others = [*around(_first_guess(spec, study, executions)), *others]
    points += (point for point in others if _is_in_reach(point, spec, best.point if best else None))
    found: dict[Key, tuple[Point, TrialConfig]] = {}
    for point in points:
        if is_inside(point, allowed) and (config := executions.any_config(point)):
            found.setdefault(setting(config), (point, config))
    return found


def _first_guess(spec: Spec, study: Study, executions: Executions) -> Json:
    point = prior.first_guess(spec.domains)
    config = executions.any_config(point)
    if config and (rate := Forecast(study).prior_rate(config)):
        point["learning_rate"] = prior.nearest_rate(spec.domains["learning_rate"], rate)
    return point


def _is_in_reach(point: Point, spec: Spec, best: Point | None) -> bool:
    """Past the end of an open range, the search takes one stride at a time, in one knob."""
    for name, stride in _STRIDES.items():
        domain = spec.domains[name]
        if not isinstance(domain, Range) or domain.low <= point[name] <= domain.high:
            continue
        if not best or not best[name] / stride <= point[name] <= best[name] * stride:
            return False
        changed = [other for other in SETTING if point[other] != best[other]]
        if point[name] != best[name] and changed != [name]:
            return False
    return True
