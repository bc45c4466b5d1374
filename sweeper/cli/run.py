"""`sweeper run`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from sweeper.data.texts import check_first_rows
from sweeper.errors import InputError, NoResultError, SweeperError
from sweeper.folder import StudyFolder
from sweeper.reporting.stored import open_study
from sweeper.reporting.summary import print_frontier, why_no_result
from sweeper.reporting.terminal import Terminal
from sweeper.spec.load import load_spec
from sweeper.spec.schema import Spec, dated
from sweeper.tracking.location import how_to_open, tracking_uri
from sweeper.units import parse_duration
from sweeper.workers.stopping import StopSwitch


def run(
    space: Annotated[Path, typer.Argument(help="The search space, a YAML file.")],
    out: Annotated[
        Path | None,
        typer.Option(help="The study's folder; {date} is today.", show_default="reports/<name>"),
    ] = None,
    trials: Annotated[int | None, typer.Option(min=1, help="Trials in all, across runs.")] = None,
    time: Annotated[str | None, typer.Option(help="Stop after this long, such as 90m.")] = None,
    warm_start: Annotated[
        Path | None, typer.Option(metavar="OLD_DIR", help="Try that study's frontier first.")
    ] = None,
) -> None:
    """Run the study, or go on with the one in its folder."""
    spec = _with_budget(load_spec(space), trials, time)
    check_first_rows(spec.data)
    uri = tracking_uri(spec)
    first = [trial.config for trial in open_study(warm_start).frontier] if warm_start else []
    out = out or Path("reports", re.sub(r'[\\/:*?"<>|]|^\.', "_", spec.name))
    folder, switch = StudyFolder(Path(dated(str(out))).expanduser()), StopSwitch(spec.budget.time)

    with switch.listening(), folder.locked(), Terminal() as terminal:
        from sweeper.search.study import run_study

        ending = run_study(spec, folder, switch, terminal, first)
    completed = any(record.state == "complete" for record in ending.records)
    if completed and ending.manifest:
        print_frontier(spec, ending.manifest, ending.records, ending.finalists)
        print(f"Tables: {folder.path}\nMLflow: {how_to_open(uri)}")
    if ending.signal:
        terminal.say("Stopped. The same command goes on from here.")
        raise typer.Exit(128 + ending.signal)
    if ending.failure:
        raise (SweeperError if completed else NoResultError)(ending.failure)
    if not completed:
        raise NoResultError(why_no_result(spec, ending.manifest, ending.records))


def _with_budget(spec: Spec, trials: int | None, time: str | None) -> Spec:
    try:
        seconds = spec.budget.time if time is None else parse_duration(time)
    except ValueError as error:
        raise InputError(f"--time {error}") from None
    budget = spec.budget.model_copy(
        update={"trials": trials or spec.budget.trials, "time": seconds}
    )
    return spec.model_copy(update={"budget": budget})
