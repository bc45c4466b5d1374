"""Ask a worker what a file's few very long rows cost a space."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from sweeper.core.files import Json
from sweeper.core.knobs import KNOBS, LEANEST
from sweeper.data.example import Example
from sweeper.data.long_rows import LongRowCost
from sweeper.data.sampled import Sample
from sweeper.spec.domains import ends
from sweeper.spec.rules import Rules
from sweeper.spec.schema import Spec
from sweeper.workers.messages import Ask, Predict


def long_row_costs(
    spec: Spec, rules: Rules, samples: Mapping[tuple[str, str], Sample], limit_bytes: int, ask: Ask
) -> Iterator[LongRowCost]:
    """For the first model, under its first prompt template."""
    (model, template), sample = next(iter(samples.items()))
    point = _leanest(spec) | {"model": model}
    if not sample.long_rows or not (config := rules.resolve(point)):
        return

    def predict(longest: list[Example], scored: list[Example]) -> int:
        source = rules.models[model].source
        rows = replace(sample, longest=longest, eval=scored)
        own_rules = replace(rules, usual_tokens={(model, template): rows.usual_tokens})
        own_config = own_rules.resolve(point) or config
        return ask(Predict.of(source, own_config, rules.device, rows)).total_bytes

    yield LongRowCost.of(sample.long_rows, sample, predict, limit_bytes)


def _leanest(spec: Spec) -> Json:
    point: Json = {name: ends(domain)[0] for name, domain in spec.domains.items()}
    for name, value in LEANEST.items():
        values = ends(spec.domains[name])
        if KNOBS[name].grows_memory:
            point[name] = min(values)
        elif value in values:
            point[name] = value
    return point
