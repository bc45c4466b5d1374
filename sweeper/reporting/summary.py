"""What a run ends with: the frontier as a table, or why there is none."""

from collections.abc import Mapping, Sequence
from typing import get_args

from rich import box
from rich.console import Console
from rich.table import Table

from sweeper.core.knob import short_value
from sweeper.core.knobs import KNOBS, LEANEST, describe, short_name
from sweeper.core.measures import SPEED
from sweeper.core.outcomes import OutOfMemory, Phase
from sweeper.core.units import format_size
from sweeper.reporting.cautions import cautions
from sweeper.reporting.gains import gain_over_baseline
from sweeper.reporting.reasons import for_goal, headline, reasons
from sweeper.reporting.words import counts, length
from sweeper.spec.domains import Domain, ends
from sweeper.study.pick import Pick, Recommendation
from sweeper.study.study import Study
from sweeper.study.trial import Trial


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


def print_summary(study: Study) -> None:
    found = for_goal(study)
    if not isinstance(found, str) and (gain := gain_over_baseline(study, Pick().of(study))):
        print(f"{gain}\n")
    if isinstance(found, Recommendation):
        print_recommendation(study, found)
        for caution in cautions(study, [found.trial]):
            print(f"  Note: {caution}")
    if found:
        print(f"{found}\n" if isinstance(found, str) else "")
    print_frontier(study)


def print_recommendation(study: Study, found: Recommendation) -> None:
    print(headline(study, found))
    for name, text in reasons(study, found).items():
        print(f"  {name}: {text}")


def print_frontier(study: Study) -> None:
    print(f"Pareto frontier: {len(study.frontier)} of {len(study.trials)} trials ({counts(study)})")
    _print_trials(study, study.frontier)
    for fraction in sorted({trial.fraction for trial in study.finalists}):
        longer = [trial for trial in study.finalists if trial.fraction == fraction]
        print(f"Finalists, trained on {length(study, longer[0])}")
        _print_trials(study, [trial for trial in longer if trial.is_complete])
    loss = study.manifest.loss
    for name, untrained in study.manifest.baselines.items():
        stored = "" if untrained["quantization"] == "none" else f" in {untrained['quantization']}"
        print(f"Untrained {name}{stored}: {loss.label} {loss.format(untrained[loss.name])}")


def _print_trials(study: Study, trials: Sequence[Trial]) -> None:
    objectives, loss = study.manifest.objectives, study.manifest.loss
    table = new_table(
        ["trial", *map(short_name, study.varied), *(each.heading for each in objectives)]
    )
    for trial in sorted(
        trials, key=lambda trial: (loss.of(trial.result), SPEED.badness(trial.result))
    ):
        values = trial.config.values()
        knobs = (short_value(values[knob]) for knob in study.varied)
        table.add_row(str(trial.name), *knobs, *(each.text(trial.result) for each in objectives))
    print_table(table)


def why_no_result(study: Study | None) -> str:
    tried = [trial for trial in study.trials if trial.uses_budget] if study else []
    if not study or not tried:
        return "The time was up before a trial completed. Run again with more --time."
    too_large = [
        (trial, trial.outcome) for trial in tried if isinstance(trial.outcome, OutOfMemory)
    ]
    if len(too_large) < len(tried):
        last = next(
            trial for trial in reversed(tried) if not isinstance(trial.outcome, OutOfMemory)
        )
        return f"No trial completed. Trial {last.number} {last.state}: {last.outcome.reason}"
    closest, _ = max(too_large, key=lambda pair: _nearness(*pair))
    predicted = closest.predicted_peak_memory_bytes
    needs = f" It would need about {format_size(predicted)}." if predicted else ""
    return (
        f"Nothing fits in {format_size(study.manifest.memory_limit_bytes)}. The closest was trial "
        f"{closest.number} ({describe(closest.config, study.varied) or 'the only one'}), "
        f"which ran {closest.outcome.reason}.{needs}\nTry: {'; '.join(_remedies(study.domains))}."
    )


def _nearness(trial: Trial, outcome: OutOfMemory) -> tuple[object, ...]:
    """By the least predicted memory, then by the latest phase, then by the lightest settings."""
    config = trial.config
    lighter = (bool(config.checkpointing), -config.batch_size, config.quantization == "nf4")
    return -(trial.predicted_peak_memory_bytes or 0), get_args(Phase).index(outcome.phase), *lighter


def _remedies(domains: Mapping[str, Domain]) -> list[str]:
    knobs = [
        f"{name}: {short_value(value)}"
        for name, value in LEANEST.items()
        if KNOBS[name].saves_much and value not in ends(domains[name])
    ]
    return [*knobs, "a lower data.max_length", "a smaller model", "a higher device.memory_limit"]
