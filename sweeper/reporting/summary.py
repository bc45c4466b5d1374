"""What a run ends with: the frontier as a table, or why there is none."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

from rich import box
from rich.console import Console
from rich.table import Table

from sweeper.folder import Manifest
from sweeper.frontier import frontier
from sweeper.record import Record
from sweeper.reporting.words import describe, short_name, short_value, speed
from sweeper.spec.domains import ends
from sweeper.spec.schema import Spec
from sweeper.trial import Completed, OutOfMemory, Phase
from sweeper.units import format_size


def new_table(headings: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def print_table(table: Table) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    # Wider than the screen rather than with a digit cut off.
    console.width = max(
        console.width, console.measure(table, options=console.options.update_width(999)).maximum
    )
    console.print(table)


def print_frontier(
    spec: Spec, manifest: Manifest, records: Sequence[Record], finalists: Sequence[Record]
) -> None:
    on_frontier = frontier(records, manifest.loss_name)
    counts = ", ".join(f"{n} {state}" for state, n in Counter(it.state for it in records).items())
    print(f"Pareto frontier: {len(on_frontier)} of {len(records)} trials ({counts})")
    _print_trials(spec, manifest.loss_name, [it for it in records if it.number in on_frontier])
    if finalists:
        print(f"Finalists, trained on {spec.finalist_examples:,} examples")
        _print_trials(spec, manifest.loss_name, finalists)
    for name, baseline in manifest.baselines.items():
        stored = "" if baseline["quantization"] == "none" else f" in {baseline['quantization']}"
        loss = f"{manifest.loss_name.replace('_', ' ')} {baseline[manifest.loss_name]:.4f}"
        print(f"Untrained {name}{stored}: {loss}")


def _print_trials(spec: Spec, loss_name: str, records: Sequence[Record]) -> None:
    table = new_table(
        ["trial", *map(short_name, spec.searched), "tokens/s", "peak", loss_name.replace("_", " ")]
    )
    results = [(it, it.outcome) for it in records if isinstance(it.outcome, Completed)]
    results.sort(key=lambda pair: (getattr(pair[1], loss_name), -pair[1].tokens_per_second))
    for record, outcome in results:
        values = record.config.values()
        table.add_row(
            str(record.number),
            *(short_value(values[knob]) for knob in spec.searched),
            speed(outcome),
            format_size(outcome.peak_memory_bytes),
            f"{getattr(outcome, loss_name):.4f}",
        )
    print_table(table)


def why_no_result(spec: Spec, manifest: Manifest | None, records: Sequence[Record]) -> str:
    tried = [record for record in records if record.uses_budget]
    if not manifest or not tried:
        return "The time was up before a trial completed. Run again with more --time."
    too_large = [(it, it.outcome) for it in tried if isinstance(it.outcome, OutOfMemory)]
    if len(too_large) < len(tried):
        last = next(it for it in reversed(tried) if not isinstance(it.outcome, OutOfMemory))
        return f"No trial completed. Trial {last.number} {last.state}: {last.reason}"
    closest, _ = max(too_large, key=lambda pair: _nearness(*pair))
    predicted = closest.predicted_peak_memory_bytes
    needs = f" It would need about {format_size(predicted)}." if predicted else ""
    return (
        f"Nothing fits in {format_size(manifest.memory_limit_bytes)}. The closest was trial "
        f"{closest.number} ({describe(closest.config, spec.searched) or 'the only one'}), "
        f"which ran {closest.reason}.{needs}\nTry: {'; '.join(_remedies(spec))}."
    )


def _nearness(record: Record, outcome: OutOfMemory) -> tuple[object, ...]:
    config = record.config
    lighter = (bool(config.checkpointing), -config.batch_size, config.quantization == "nf4")
    return (
        -(record.predicted_peak_memory_bytes or 0),
        get_args(Phase).index(outcome.phase),
        *lighter,
    )


def _remedies(spec: Spec) -> list[str]:
    lighter = {"method": "lora", "batch_size": 1, "checkpointing": True, "quantization": "nf4"}
    missing = {k: v for k, v in lighter.items() if v not in ends(spec.domains[k])}
    knobs = [f"{knob}: {short_value(value)}" for knob, value in missing.items()]
    return [*knobs, "a lower data.max_length", "a smaller model", "a higher device.memory_limit"]
