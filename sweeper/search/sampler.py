"""Candidates for the next trial, best first. The caller takes the first that is new and can run."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

import optuna

from sweeper.core.files import Json
from sweeper.core.knob import Point, Value
from sweeper.core.knobs import KNOBS
from sweeper.search.store import StudyStore, tell
from sweeper.spec.domains import Choice, Domain, ends
from sweeper.study.trial import Trial

_RANDOM_START = 6  # Trials are dear, so TPE takes over sooner than Optuna's ten.
_TPE_DRAWS = 8
_RANDOM_DRAWS = 200


def candidates(
    store: StudyStore,
    domains: Mapping[str, Domain],
    sampler: str,
    seed: int,
    earlier: Sequence[Trial] = (),
) -> Iterator[Point]:
    """Ends only after offering every combination, so an exhausted space is known for certain.

    TPE also learns from `earlier`, which are another study's trials.
    """
    # Seeded by the trial's number too, or a resumed study would replay its first draws.
    rng = random.Random(f"{seed} {len(store.points)}")
    if sampler == "tpe":
        yield from _tpe(store, domains, rng, earlier)
    if sampler != "grid":
        yield from (_draw(domains, rng) for _ in range(_RANDOM_DRAWS))
    # The knobs that decide which base is loaded change most slowly.
    names = sorted(domains, key=lambda name: name != "model" and not KNOBS[name].reloads_base)
    for values in product(*(_every_value(domains[name], rng) for name in names)):
        yield dict(zip(names, values, strict=True))


def _tpe(
    store: StudyStore, domains: Mapping[str, Domain], rng: random.Random, earlier: Sequence[Trial]
) -> Iterator[Point]:
    """The space may have changed since a trial ran, so TPE is told of those that lie in it now."""
    free = {
        name: each for name, each in store.distributions.items() if len(ends(domains[name])) > 1
    }
    tpe = optuna.samplers.TPESampler(
        seed=rng.getrandbits(32),
        n_startup_trials=_RANDOM_START,
        multivariate=True,
        constant_liar=False,
    )
    study = optuna.create_study(sampler=tpe, directions=store.study.directions)
    known = [(vars(trial.config), trial) for trial in earlier]
    for point, trial in known + [(store.point(trial), trial) for trial in store.trials]:
        is_inside = all(domains[name].holds(point[name]) for name in free)
        if is_inside and trial.state not in ("failed", "interrupted"):
            study.enqueue_trial({name: point[name] for name in free})
            tell(study, study.ask(free), trial.outcome, store.manifest.objectives)
    for _ in range(_TPE_DRAWS if len(study.trials) >= _RANDOM_START else 0):
        yield _draw(domains, rng) | study.ask(free).params


def _draw(domains: Mapping[str, Domain], rng: random.Random) -> Json:
    return {name: _random_value(domain, rng) for name, domain in domains.items()}


def _random_value(domain: Domain, rng: random.Random) -> Value:
    if isinstance(domain, Choice):
        return rng.choice(domain.values)
    margin = 0.49 if domain.whole else 0  # Or rounding would give each end half its chance.
    low, high = domain.low - margin, domain.high + margin
    if domain.log:
        value = math.exp(rng.uniform(math.log(low), math.log(high)))
    else:
        value = rng.uniform(low, high)
    return round(value) if domain.whole else min(max(value, low), high)


def _every_value(domain: Domain, rng: random.Random) -> Sequence[Value]:
    if isinstance(domain, Choice):
        return domain.values
    if domain.whole:
        return range(int(domain.low), int(domain.high) + 1)
    return [_random_value(domain, rng)]
