"""Candidates for the next trial, best first. The caller takes the first that is new and can run."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import optuna

from sweeper.search.ledger import Ledger
from sweeper.spec.domains import Choice, Domain, ends
from sweeper.spec.rules import Point

_RANDOM_START = 6  # Trials are dear, so TPE takes over sooner than Optuna's ten.
_TPE_DRAWS = 8
_RANDOM_DRAWS = 200


def candidates(
    ledger: Ledger, domains: Mapping[str, Domain], sampler: str, seed: int
) -> Iterator[Point]:
    """Ends only after offering every combination, so an exhausted space is known for certain."""
    # Seeded by the trial's number too, or a resumed study would replay its first draws.
    rng = random.Random(f"{seed} {len(ledger.params)}")
    if sampler == "tpe":
        yield from _tpe(ledger, domains, rng)
    if sampler != "grid":
        yield from (_draw(domains, rng) for _ in range(_RANDOM_DRAWS))
    # The knobs that decide which base is loaded change most slowly.
    names = sorted(domains, key=lambda name: name not in ("model", "quantization", "precision"))
    for values in product(*(_every_value(domains[name], rng) for name in names)):
        yield dict(zip(names, values, strict=True))


def _tpe(ledger: Ledger, domains: Mapping[str, Domain], rng: random.Random) -> Iterator[Point]:
    tpe = optuna.samplers.TPESampler(
        seed=rng.getrandbits(32),
        n_startup_trials=_RANDOM_START,
        multivariate=True,
        constant_liar=False,
    )
    unsaved = optuna.trial.create_trial(state=optuna.trial.TrialState.RUNNING)
    free = {name: it for name, it in ledger.distributions.items() if len(ends(domains[name])) > 1}
    for _ in range(_TPE_DRAWS):
        if not (params := tpe.sample_relative(ledger.study, unsaved, free)):
            return
        yield _draw(domains, rng) | params


def _draw(domains: Mapping[str, Domain], rng: random.Random) -> dict[str, Any]:
    return {name: _random_value(domain, rng) for name, domain in domains.items()}


def _random_value(domain: Domain, rng: random.Random) -> Any:
    if isinstance(domain, Choice):
        return rng.choice(domain.values)
    low, high = (
        (domain.low - 0.49, domain.high + 0.49) if domain.whole else (domain.low, domain.high)
    )
    if domain.log:
        value = math.exp(rng.uniform(math.log(low), math.log(high)))
    else:
        value = rng.uniform(low, high)
    return round(value) if domain.whole else min(max(value, low), high)


def _every_value(domain: Domain, rng: random.Random) -> Sequence[Any]:
    if isinstance(domain, Choice):
        return domain.values
    if domain.whole:
        return range(int(domain.low), int(domain.high) + 1)
    return [_random_value(domain, rng)]
