"""What a budget that is a number is spent on, once the script has had its share."""

import random
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

import optuna
from optuna.exceptions import ExperimentalWarning
from optuna.trial import TrialState

from sweeper.core.knob import Point
from sweeper.core.knobs import EXECUTION
from sweeper.spec import domains
from sweeper.spec.domains import Choice, Domain, Range, ends
from sweeper.spec.schema import Spec
from sweeper.study.store import distribution
from sweeper.study.study import Study

_DRAWS = 50  # that may all have been tried, before the rest of the space is gone through in order
_RANDOM_TRIALS = 3  # before TPE begins to fit. Its own default of 10 is most of a usual budget.


def suggestions(spec: Spec, study: Study, count: int) -> Iterator[list[Point]]:
    """Recipes, `count` at a time. Some may have been tried."""
    # Seeded by the count of trials too, or a resumed study would repeat its first draws.
    rng = random.Random(f"{spec.seed} {len(study.losses)} {len(study.too_large)}")
    space = spec.domains | {name: Choice(ends(spec.domains[name])[:1]) for name in EXECUTION}
    if spec.search.sampler == "random":
        yield from _batches((domains.draw(space, rng) for _ in range(_DRAWS)), count)
    elif spec.search.sampler != "grid":
        yield from _batches(islice(_tpe(space, study, rng.getrandbits(32)), _DRAWS), count)
    yield from _batches(domains.every_point(space, rng), count)


def every_point(spec: Spec, count: int) -> Iterator[list[Point]]:
    return _batches(domains.every_point(spec.domains, random.Random(spec.seed)), count)


def _tpe(space: dict[str, Domain], study: Study, seed: int) -> Iterator[Point]:
    """Optuna's TPE, told of each recipe once. One that fits in no execution violates `memory`.

    It asks in a study of its own, so the stored one holds only the trials that were run.
    """
    searched = {name: _widened(space[name], name, study) for name in domains.searched(space)}
    distributions = {name: distribution(domain) for name, domain in searched.items()}
    with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
    scratch = optuna.create_study(sampler=sampler)
    latest = {t.config.recipe: t for t in (*study.too_large, *study.trainings) if not t.is_longer}
    for trial in latest.values():
        params = {name: trial.point[name] for name in searched}
        if domains.is_inside(params, searched):
            told = optuna.trial.create_trial(
                state=TrialState.COMPLETE if trial.is_complete else TrialState.PRUNED,
                value=study.log_loss(trial) if trial.is_complete else None,
                params=params,
                distributions=distributions,
                constraints={"memory": float(not trial.has_trained)},
            )
            scratch.add_trial(told)
    fixed = {name: ends(domain)[0] for name, domain in space.items()}
    while True:
        yield fixed | scratch.ask(distributions).params


def _widened(domain: Domain, name: str, study: Study) -> Domain:
    """An open range reaches twice as far as the best trial."""
    if not (isinstance(domain, Range) and domain.open and study.complete):
        return domain
    best = getattr(min(study.complete, key=study.log_loss).config, name)
    low = max(domain.reach.low, min(domain.low, best / 2))
    return replace(
        domain, low=low, high=min(domain.reach.high, max(domain.high, best * 2)), open=False
    )


def _batches(points: Iterable[Point], count: int) -> Iterator[list[Point]]:
    rest = iter(points)
    while batch := list(islice(rest, count)):
        yield batch
