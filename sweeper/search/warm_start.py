"""Find another study's frontier in this study's space."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from sweeper.core.knob import Point
from sweeper.core.knobs import TrialConfig
from sweeper.spec.domains import Choice, Domain, searched
from sweeper.spec.rules import Rules


def points_of(
    configs: Sequence[TrialConfig], domains: Mapping[str, Domain], rules: Rules
) -> Iterator[Point]:
    """A point for each configuration whose searched knobs this space can still reach."""
    for config in configs:
        options = {}
        for name, domain in domains.items():
            value = getattr(config, name)
            if isinstance(domain, Choice):
                # If it is not listed, it may be what `auto` or `2r` comes to.
                options[name] = (value,) if value in domain.values else domain.values
            else:
                options[name] = (min(max(value, domain.low), domain.high),)
        for values in product(*options.values()):
            point = dict(zip(options, values, strict=True))
            found = rules.resolve(point)
            if found and all(
                getattr(found, name) == getattr(config, name) for name in searched(domains)
            ):
                yield point
                break
