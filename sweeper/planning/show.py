"""A plan as JSON, and as tables."""

import math
from collections import defaultdict
from collections.abc import Callable

from sweeper.core.files import Json
from sweeper.core.knob import short_value
from sweeper.core.knobs import describe, short_name
from sweeper.core.units import format_duration, format_size
from sweeper.planning.plan import MEMORY_KNOBS, Entry, Plan
from sweeper.reporting.summary import new_table, print_table

_PARTS = ("weights", "gradients", "optimizer", "activations")
_DOUBT = 1.25  # An estimate is shown from this many times less to this many times more.


def as_json(plan: Plan, entry: Entry) -> Json:
    values, estimate = entry.config.values(), entry.estimate
    price = plan.gpu.price if plan.gpu else None
    seconds = estimate.training_seconds if estimate else None
    return {knob: values[knob] for knob in MEMORY_KNOBS} | {
        "predicted_peak_memory_bytes": entry.prediction.total_bytes,
        "fits": entry.fits,
        "lower_bound": entry.prediction.lower_bound,
        "breakdown": {part: getattr(entry.prediction, part) for part in _PARTS},
        "gpu": plan.gpu and plan.gpu.name,
        "predicted_tokens_per_second": estimate and estimate.tokens_per_second,
        "predicted_training_seconds": seconds,
        "predicted_search_seconds": estimate and estimate.search_seconds,
        "predicted_cost": None if price is None or seconds is None else price * seconds / 3600,
    }


def print_plan(plan: Plan, entries: list[Entry]) -> None:
    knobs = [knob for knob in MEMORY_KNOBS if knob in plan.spec.searched]
    print(
        f"Predicted for {plan.device.name}, a limit of {format_size(plan.limit_bytes)}, "
        f"and rows of up to {plan.longest:,} tokens"
    )
    is_timed = any(entry.estimate for entry in entries)
    table = new_table(
        [*map(short_name, knobs), *_PARTS, "peak", "fits", *["tokens/s, estimated"] * is_timed]
    )
    for entry in entries:
        sizes = [getattr(entry.prediction, part) for part in (*_PARTS, "total_bytes")]
        verdict = "no" if not entry.fits else "perhaps" if entry.prediction.lower_bound else "yes"
        cells = [*_values(entry, knobs), *map(format_size, sizes), verdict]
        cells += (
            [_range(entry.estimate.tokens_per_second, "{:,.0f}".format)] if entry.estimate else []
        )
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
        count = fitting * tunings
        size = f"{count:,} trial{'s' * (count > 1)}" if count < math.inf else "a continuous range"
        budget = plan.spec.budget
        work = "at most 2" if budget.full_trainings == "auto" else f"{budget.full_trainings:g}"
        spent = f"{work} full trainings" if plan.spec.goal else budget.trials
        print(f"The study has {size} to choose from, and a budget of {spent}.")


def print_times(plans: list[tuple[Plan, list[Entry]]]) -> None:
    """For each device, its fastest configuration that fits."""
    table = new_table(
        ["device", "fastest settings", "tokens/s", "training", "search", "cost of both"]
    )
    for plan, entries in plans:
        timed = [(entry.estimate, entry.config) for entry in entries if entry.estimate]
        if not timed:
            table.add_row(
                plan.device.name, "no estimate" if any(e.fits for e in entries) else "nothing fits"
            )
            continue
        best, config = max(timed, key=lambda pair: pair[0].tokens_per_second)
        cells = [describe(config, [k for k in MEMORY_KNOBS if k in plan.spec.searched])]
        cells.append(_range(best.tokens_per_second, "{:,.0f}".format))
        if best.training_seconds and best.search_seconds:
            times = best.training_seconds, best.search_seconds
            cells += [_range(seconds, format_duration) for seconds in times]
            if plan.gpu and plan.gpu.price is not None:
                # A goal's search includes its training, unless the budget is too small for one.
                seconds = times[1] if plan.spec.goal and times[1] >= times[0] else sum(times)
                cells.append(_range(plan.gpu.price * seconds / 3600, "{:,.2f}".format))
        table.add_row(plan.device.name, *cells)
    if any(entry.estimate for _, entries in plans for entry in entries):
        print("\nThese are estimates from the traced step. Loading and scoring add to them.")
        if not all(plan.device.accelerator for plan, _ in plans):
            print("A CPU can take twice as long as its estimate, most of all on small batches.")
        print_table(table)


def _range(value: float, text: Callable[[float], str]) -> str:
    return f"{text(value / _DOUBT)} to {text(value * _DOUBT)}"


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
