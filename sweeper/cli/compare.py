"""`sweeper compare`."""

from pathlib import Path
from typing import Annotated

import typer

from sweeper.core.errors import NoResultError
from sweeper.core.knobs import describe
from sweeper.core.measures import BITS_PER_BYTE, EVAL_LOSS, MEMORY, PREFERENCE_ERROR, SPEED, Measure
from sweeper.reporting import comparison
from sweeper.reporting.comparison import Changes, key_of
from sweeper.reporting.summary import new_table, print_table
from sweeper.reporting.words import length
from sweeper.study.folder import open_study
from sweeper.study.study import Study

_REGRESSION = 4


def _percent(what: str) -> object:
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

    thresholds = {SPEED: speed_threshold, MEMORY: memory_threshold, EVAL_LOSS: loss_threshold}
    found = {
        measure: comparison.changes(old, new, measure, limit / 100)
        for measure, limit in thresholds.items()
    }
    values = [trial.config.values() for trial in old.trials + new.trials]
    knobs = [knob for knob in values[0] if len({row[knob] for row in values}) > 1]
    _print_configurations(new, found, knobs)
    if new.frontier:
        _print_frontiers(old, new)

    regressions = [
        f"{describe(trial.config, knobs) or 'the configuration'} is now {trial.state}, not complete"
        for trial in comparison.broken(old, new)
    ]
    for measure, changes in found.items():
        if changes.overall and changes.overall.regression:
            regressions.append(f"{measure.noun} {changes.overall}")
        elif count := sum(change.regression for change in changes.each.values()):
            regressions.append(f"{measure.noun}, in {count} of {len(changes.each)} configurations")
    best = comparison.best_loss_change(old, new, loss_threshold / 100)
    if best and best.regression:
        regressions.append(f"the best loss at the goal's full length {best}")
    if not new.frontier:
        regressions.append("no trial completed")
    for regression in regressions:
        print(f"Regression: {regression}")
    if regressions:
        raise typer.Exit(_REGRESSION)
    unjudged = [measure.noun for measure, changes in found.items() if not changes.overall]
    if rescored and unjudged == [EVAL_LOSS.noun]:
        print("No regression in speed or memory.")
    elif unjudged:
        what = ", ".join(unjudged)
        print(f"Not judged, for want of a shared trial of equal length: {what}. Use --warm-start.")
    else:
        print("No regression.")


def _print_machine(old: Study, new: Study) -> None:
    if not (ratio := comparison.machine_change(old, new)):
        print("A study has no yardstick, so a slower machine would look like slower software.")
    elif comparison.same_yardstick(old, new):
        print(f"The machine's own speed changed by {ratio - 1:+.1%}. That is not counted below.")
    else:
        print(
            f"The yardstick's speed changed by {ratio - 1:+.1%}. It is counted below, since the "
            "device, its driver or torch changed too."
        )


def _print_configurations(new: Study, found: dict[Measure, Changes], knobs: list[str]) -> None:
    table = new_table(["in both studies", *(measure.noun for measure in found)])
    for trial in new.ended:
        row = [changes.each.get(key_of(new, trial, measure)) for measure, changes in found.items()]
        if trial.is_complete and any(row):
            cells = [
                f"{change} !" if change and change.regression else str(change or "")
                for change in row
            ]
            longer = "" if not trial.is_longer else f" on {length(new, trial)}"
            table.add_row(f"#{trial.number} {describe(trial.config, knobs)}{longer}", *cells)
    if table.rows:
        table.add_section()
        table.add_row("mean", *(str(changes.overall or "") for changes in found.values()))
        print_table(table)


def _print_frontiers(old: Study, new: Study) -> None:
    """Shown and not judged: two searches reach different frontiers by luck alone."""
    table = new_table(["frontier", "old", "new", "change"])
    table.add_row("trials", str(len(old.frontier)), str(len(new.frontier)), "")
    measures = [SPEED, MEMORY]
    if not comparison.scored_differently(old, new):
        otherwise = PREFERENCE_ERROR if old.manifest.pairs else BITS_PER_BYTE
        measures.append(old.manifest.loss if old.manifest.loss is new.manifest.loss else otherwise)
    for measure in measures:
        results = ([trial.result for trial in study.frontier] for study in (old, new))
        before, after = (measure.of(min(each, key=measure.badness)) for each in results)
        change = f"{after / before - 1:+.1%}" if before else ""
        table.add_row(measure.extreme, measure.format(before), measure.format(after), change)
    print_table(table)
