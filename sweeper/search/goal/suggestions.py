"""Optuna's suggestions for the knobs that change the loss."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, IntDistribution

from sweeper.core.knob import Point
from sweeper.core.sharing import SETTING
from sweeper.search.store import distribution
from sweeper.spec.domains import Choice, Domain, ends, landmarks

ASKED = 24  # suggestions at a time, of which the forecast takes the most promising
_RANDOM_START = 2  # settings, after which TPE takes over
_ROUNDS = 4  # of asking, before the space is gone through in order
_STEPS = 8  # in a continuous range, or in each of its factors of ten
_MOST_LISTED = 5000


def suggestions(
    domains: Mapping[str, Domain],
    told: Sequence[tuple[Point, float | None]],
    sampler: str,
    seed: int,
) -> Iterator[list[Point]]:
    """Batches of points. `told` has each tried point's forecast, or None if it cannot be used.

    Every result revises the forecasts of all the settings, and Optuna cannot be told a trial twice.
    So each choice gets a study of its own, in memory.
    """
    searched = {name: domains[name] for name in SETTING if len(ends(domains[name])) > 1}
    fixed = {name: ends(domain)[0] for name, domain in domains.items()}
    scales = {name: scale for name, domain in searched.items() if (scale := _scale(domain))}
    distributions: dict[str, BaseDistribution] = {
        name: IntDistribution(0, len(scales[name]) - 1) if name in scales else distribution(domain)
        for name, domain in searched.items()
    }
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=_sampler(sampler, seed))
    worst = max((loss for _, loss in told if loss is not None), default=0) + 1
    for point, loss in told:
        if all(domain.holds(point[name]) for name, domain in searched.items()):
            places = {name: _nearest(scale, point[name]) for name, scale in scales.items()}
            study.enqueue_trial({name: point[name] for name in searched} | places)
            study.tell(study.ask(distributions), worst if loss is None else loss)

    for _ in range(0 if sampler == "grid" else _ROUNDS):
        asked = [study.ask(distributions).params for _ in range(ASKED)]
        yield [
            fixed | params | {name: scale[params[name]] for name, scale in scales.items()}
            for params in asked
        ]
    every = islice(product(*map(landmarks, searched.values())), _MOST_LISTED)
    while batch := list(islice(every, 20 * ASKED)):
        yield [fixed | dict(zip(searched, values, strict=True)) for values in batch]


def _sampler(name: str, seed: int) -> optuna.samplers.BaseSampler:
    if name == "random":
        return optuna.samplers.RandomSampler(seed)
    # The constant liar keeps the suggestions of one batch apart.
    return optuna.samplers.TPESampler(
        seed=seed, n_startup_trials=_RANDOM_START, multivariate=True, constant_liar=True
    )


def _scale(domain: Domain) -> list[Any] | None:
    """The numbers to choose from, in order, so that Optuna knows which are neighbours.

    A continuous range gets steps, or trainings would be spent on telling 1.45e-3 from 1.5e-3.
    """
    if isinstance(domain, Choice):
        is_numeric = not any(isinstance(value, str | bool) for value in domain.values)
        return sorted(domain.values) if is_numeric else None
    if domain.whole:
        return None
    decades = math.log10(domain.high / domain.low) if domain.log else 0
    count = 1 + max(_STEPS, round(_STEPS * decades))
    inside = (np.geomspace if domain.log else np.linspace)(domain.low, domain.high, count)[1:-1]
    return sorted(
        {domain.low, domain.high, *filter(domain.holds, (float(f"{x:.2g}") for x in inside))}
    )


def _nearest(scale: list[float], value: float) -> int:
    return min(range(len(scale)), key=lambda place: abs(scale[place] - value))
