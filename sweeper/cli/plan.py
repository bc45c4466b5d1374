"""`sweeper plan`."""

import json
import os
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from sweeper.data.texts import check_first_rows
from sweeper.spec.load import load_spec


def plan(
    space: Annotated[Path, typer.Argument(help="The search space, a YAML file.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON list.")] = False,
) -> None:
    """Predict each configuration's peak memory. Needs no weights, data or GPU."""
    spec = load_spec(space, needs_data=False)
    check_first_rows(spec.data)

    from sweeper.planning import show
    from sweeper.planning.plan import Plan, is_elsewhere
    from sweeper.reporting.terminal import Terminal
    from sweeper.workers.local import LocalWorker
    from sweeper.workers.pool import Pool
    from sweeper.workers.stopping import StopSwitch

    handle, name = tempfile.mkstemp(prefix="sweeper-plan-", suffix=".log")
    os.close(handle)
    device = "cpu" if is_elsewhere(spec) or spec.device.type == "cpu" else "auto"
    with Terminal() as terminal, closing(Pool(Path(name), StopSwitch(None))) as pool:
        pool.add(LocalWorker(device, pool.log))
        terminal.status("Reading the model's configuration")
        planned = Plan(spec, pool.ask)
        for note in planned.notes:
            terminal.warn(note)
        entries = [planned.entry(it) for it in terminal.track(planned.configs, "Tracing")]
        advice = None if any(it.fits for it in entries) else show.nothing_fits(planned, entries)
    Path(name).unlink()  # After a failure it stays, and the message names it.
    if as_json:
        print(json.dumps([show.as_json(entry) for entry in entries], indent=2))
    else:
        show.print_plan(planned, entries)
    if advice:
        typer.echo(advice, err=as_json)
