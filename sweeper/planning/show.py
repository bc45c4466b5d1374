"""A plan as JSON, and as tables."""

import math
from collections import defaultdict

from sweeper.core.files import Json
from sweeper.core.knob import short_value
from sweeper.core.knobs import describe, short_name
from sweeper.core.units import format_size
from sweeper.planning.plan import MEMORY_KNOBS, Entry, Plan
from sweeper.reporting.summary import new_table, print_table

_PARTS = ("weights", "gradients", "optimizer", "activations")


def as_json(entry: Entry) -> Json:
    values = entry.config.values()
    return {knob: values[knob] for knob in MEMORY_KNOBS} | {
        "predicted_peak_memory_bytes": entry.prediction.total_bytes,
        "fits": entry.fits,
        "lower_bound": entry.prediction.lower_bound,
        "breakdown": {part: getattr(entry.prediction, part) for part in _PARTS},
    }


def print_plan(plan: Plan, entries: list[Entry]) -> None:
    knobs = [knob for knob in MEMORY_KNOBS if knob in plan.spec.searched]
    print(
        f"Predicted for {plan.device.name}, a limit of {format_size(plan.limit_bytes)}, "
        f"and rows of up to {plan.longest:,} tokens"
    )
    table = new_table([*map(short_name, knobs), *_PARTS, "peak", "fits"])
    for entry in entries:
        sizes = [getattr(entry.prediction, part) for part in (*_PARTS, "total_bytes")]
        verdict = "no" if not entry.fits else "perhaps" if entry.prediction.lower_bound else "yes"
        cells = [*_values(entry, knobs), *map(format_size, sizes), verdict]
        table.add_row(*cells, style="" if entry.fits else "dim")
    print_table(table)
    if "batch_size" in knobs:
        _print_largest_batches(entries, [knob for knob in knobs if knob != "batch_size"])
    if any(entry.prediction.lower_bound for entry in entries):
        print(
            "This model's work depends on its data, so the trace stopped early. Its peaks are "
            "lower bounds: weights, gradients, optimizer, and the activations up to that point."
        )
    fitting, tunings = sum(entry.fits for entry in entries), plan.tunings()
    print(f"{fitting} of {len(entries)} memory configurations fit.")
    if fitting:
        size = f"{fitting * tunings:,} trials" if tunings < math.inf else "a continuous range"
        budget = plan.spec.budget
        spent = f"{budget.full_trainings:g} full trainings" if plan.spec.goal else budget.trials
        print(f"The study has {size} to choose from, and a budget of {spent}.")


def nothing_fits(plan: Plan, entries: list[Entry]) -> str:
    smallest = min(entries, key=lambda entry: entry.prediction.total_bytes)
    which = describe(smallest.config, [k for k in MEMORY_KNOBS if k in plan.spec.searched])
    text = f"Nothing fits. The smallest needs {format_size(smallest.prediction.total_bytes)}"
    text += f" ({which})." if which else "."
    if remedies := plan.remedies(smallest):
        return f"{text} It would fit with:" + "".join(f"\n  - {remedy}" for remedy in remedies)
    return f"{text} No knob saves enough: lower data.max_length, or use a smaller model."


def _print_largest_batches(entries: list[Entry], knobs: list[str]) -> None:
    largest: dict[tuple[str, ...], int] = defaultdict(int)
    for entry in entries:
        key = _values(entry, knobs)
        largest[key] = max(largest[key], entry.config.batch_size if entry.fits else 0)
    table = new_table([*map(short_name, knobs), "largest batch in the space that fits"])
    for key, batch in largest.items():
        table.add_row(*key, str(batch or "none"))
    print_table(table)


def _values(entry: Entry, knobs: list[str]) -> tuple[str, ...]:
    values = entry.config.values()
    return tuple(short_value(values[knob]) for knob in knobs)
