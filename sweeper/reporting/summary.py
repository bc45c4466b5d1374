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
from sweeper.reporting.words import describe, short_name, short_value
from sweeper.spec.domains import ends
from sweeper.spec.schema import Spec
from sweeper.trial import Completed, OutOfMemory, Phase
from sweeper.units import format_size


def print_table(table: Table) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    # Wider than the screen rather than with a digit cut off.
    console.width = max(
        console.width, console.measure(table, options=console.options.update_width(999)).maximum
    )
    console.print(table)


def print_frontier(spec: Spec, manifest: Manifest, records: Sequence[Record]) -> None:
    on_frontier = frontier(records)
    counts = ", ".join(f"{n} {state}" for state, n in Counter(it.state for it in records).items())
    print(f"Pareto frontier: {len(on_frontier)} of {len(records)} trials ({counts})")
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in [
        "trial",
        *map(short_name, spec.searched),
        "tokens/s",
        "peak memory",
        "eval loss",
    ]:
        table.add_column(heading, justify="right")
    results = [(it, it.outcome) for it in records if isinstance(it.outcome, Completed)]
    for record, outcome in sorted(results, key=lambda pair: pair[1].eval_loss):
        if record.number in on_frontier:
            values = record.config.values()
            table.add_row(
                str(record.number),
                *(short_value(values[knob]) for knob in spec.searched),
                f"{outcome.tokens_per_second:,.0f}",
                format_size(outcome.peak_memory_bytes),
                f"{outcome.eval_loss:.4f}",
            )
    print_table(table)
    for name, baseline in manifest.baselines.items():
        stored = "" if baseline["quantization"] == "none" else f" in {baseline['quantization']}"
        print(f"Untrained {name}{stored}: eval loss {baseline['eval_loss']:.4f}")


def why_no_result(spec: Spec, manifest: Manifest | None, records: Sequence[Record]) -> str:
    tried = [record for record in records if record.uses_budget]
    if not manifest or not tried:
        return "The time was up before a trial completed. Run again with more --time."
    too_large = [(it, it.outcome) for it in tried if isinstance(it.outcome, OutOfMemory)]
    if len(too_large) < len(tried):
        last = next(it for it in reversed(tried) if not isinstance(it.outcome, OutOfMemory))
        return f"No trial completed. Trial {last.number} {last.state}: {last.reason}"
    closest, _ = max(too_large, key=lambda pair: _nearness(*pair))
    return (
        f"Nothing fits in {format_size(manifest.memory_limit_bytes)}. The closest was trial "
        f"{closest.number} ({describe(closest.config, spec.searched) or 'the only one'}), "
        f"which ran {closest.reason}.\nTry: {'; '.join(_remedies(spec))}."
    )


def _nearness(record: Record, outcome: OutOfMemory) -> tuple[object, ...]:
    config = record.config
    lighter = (bool(config.checkpointing), -config.batch_size, config.quantization == "nf4")
    return get_args(Phase).index(outcome.phase), *lighter


def _remedies(spec: Spec) -> list[str]:
    lighter = {"method": "lora", "batch_size": 1, "checkpointing": True, "quantization": "nf4"}
    missing = {k: v for k, v in lighter.items() if v not in ends(spec.domains[k])}
    knobs = [f"{knob}: {short_value(value)}" for knob, value in missing.items()]
    return [*knobs, "a lower data.max_length", "a smaller model", "a higher device.memory_limit"]
