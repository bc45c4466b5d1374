"""`sweeper compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sweeper.errors import NoResultError
from sweeper.reporting import comparison
from sweeper.reporting.comparison import LOSS, MEMORY, SPEED, Changes, Measure
from sweeper.reporting.stored import StoredStudy, open_study
from sweeper.reporting.summary import new_table, print_table
from sweeper.reporting.words import describe
from sweeper.units import format_size

_REGRESSION = 4


def _percent(what: str) -> Any:
    return typer.Option(min=0, max=99, metavar="PERCENT", help=f"A regression is this much {what}.")


def compare(
    old_dir: Annotated[Path, typer.Argument(help="The earlier study's folder.")],
    new_dir: Annotated[Path, typer.Argument(help="The later study's folder.")],
    speed_threshold: Annotated[float, _percent("less speed")] = 10,
    memory_threshold: Annotated[float, _percent("more memory")] = 2,
    loss_threshold: Annotated[float, _percent("more loss")] = 1,
) -> None:
    """Say what changed between two studies. Exits with 4 for a regression."""
    old, new = open_study(old_dir), open_study(new_dir)
    if not old.frontier:
        raise NoResultError(f"{old_dir} has no complete trial to compare with.")
    changed = list(comparison.circumstances(old, new))
    old, new = comparison.as_written(old, new), comparison.as_written(new, old)
    print("Changed:" if changed else "The device, libraries, model and data are the same.")
    print("".join(f"  {line}\n" for line in changed), end="")
    _print_machine(old, new)
    if rescored := comparison.scored_differently(old, new):
        print(f"The loss of {', '.join(rescored)} is not judged: it was scored on other tokens.")

    thresholds = {SPEED: speed_threshold, MEMORY: memory_threshold, LOSS: loss_threshold}
    found = {it: comparison.changes(old, new, it, limit / 100) for it, limit in thresholds.items()}
    values = [trial.config.values() for trial in old.trials + new.trials]
    knobs = [knob for knob in values[0] if len({it[knob] for it in values}) > 1]
    _print_configurations(new, found, knobs)
    if new.frontier:
        _print_frontiers(old, new)

    regressions = [
        f"{describe(it.config, knobs) or 'the configuration'} is now {it.state}, not complete"
        for it in comparison.broken(old, new)
    ]
    for measure, changes in found.items():
        if changes.overall and changes.overall.regression:
            regressions.append(f"{measure.name} {changes.overall}")
        elif count := sum(change.regression for change in changes.each.values()):
            regressions.append(f"{measure.name}, in {count} of {len(changes.each)} configurations")
    if not new.frontier:
        regressions.append("no trial completed")
    for regression in regressions:
        print(f"Regression: {regression}")
    if regressions:
        raise typer.Exit(_REGRESSION)
    unjudged = [measure.name for measure, changes in found.items() if not changes.overall]
    if rescored and unjudged == [LOSS.name]:
        print("No regression in speed or memory.")
    elif unjudged:
        print(f"Not judged, for want of a shared trial: {', '.join(unjudged)}. Use --warm-start.")
    else:
        print("No regression.")


def _print_machine(old: StoredStudy, new: StoredStudy) -> None:
    if not (ratio := comparison.machine_change(old, new)):
        print("A study has no yardstick, so a slower machine would look like slower software.")
    elif comparison.same_yardstick(old, new):
        print(f"The machine's own speed changed by {ratio - 1:+.1%}. That is not counted below.")
    else:
        print(
            f"The yardstick's speed changed by {ratio - 1:+.1%}. It is counted below, since the "
            "device, its driver or torch changed too."
        )


def _print_configurations(
    new: StoredStudy, found: dict[Measure, Changes], knobs: list[str]
) -> None:
    table = new_table(["in both studies", *(measure.name for measure in found)])
    for trial in new.trials:
        row = [changes.each.get(it.key(trial.config)) for it, changes in found.items()]
        if trial.numbers and any(row):
            cells = [f"{it}{' !' * it.regression}" if it else "" for it in row]
            table.add_row(f"#{trial.number} {describe(trial.config, knobs)}", *cells)
    if table.rows:
        table.add_section()
        table.add_row("mean", *(str(changes.overall or "") for changes in found.values()))
        print_table(table)


def _print_frontiers(old: StoredStudy, new: StoredStudy) -> None:
    """Shown and not judged: two searches reach different frontiers by luck alone."""
    table = new_table(["frontier", "old", "new", "change"])
    table.add_row("trials", str(len(old.frontier)), str(len(new.frontier)), "")
    loss = (
        "eval_loss"
        if old.manifest.loss_name == new.manifest.loss_name == "eval_loss"
        else "bits_per_byte"
    )
    rows: list[tuple[str, str, Any, Any]] = [
        ("most tokens/s", SPEED.column, max, "{:,.0f}".format),
        ("least memory", MEMORY.column, min, format_size),
    ]
    if not comparison.scored_differently(old, new):
        rows.append((f"lowest {loss.replace('_', ' ')}", loss, min, "{:.4f}".format))
    for title, column, best, show in rows:
        a, b = (best(it.numbers[column] for it in study.frontier) for study in (old, new))
        table.add_row(title, show(a), show(b), f"{b / a - 1:+.1%}" if a else "")
    print_table(table)
