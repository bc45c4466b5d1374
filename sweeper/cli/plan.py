"""`sweeper plan`."""

import json

import typer

from sweeper.cli import options
from sweeper.data.texts import check_first_rows
from sweeper.devices.kinds import AUTO, HOST
from sweeper.spec.load import load_spec


def plan(space: options.Space, as_json: options.Json = False) -> None:
    """Predict each configuration's peak memory. Needs no weights, data or GPU."""
    spec = load_spec(space, needs_data=False)
    check_first_rows(spec.data)

    from sweeper.planning import show
    from sweeper.planning.plan import Plan, is_elsewhere
    from sweeper.reporting.terminal import Terminal
    from sweeper.workers.temporary import temporary_worker

    device = HOST if is_elsewhere(spec) or spec.device.type == HOST else AUTO
    with Terminal() as terminal, temporary_worker(device) as ask:
        terminal.status("Reading the model's configuration")
        planned = Plan(spec, ask)
        for note in planned.notes:
            terminal.warn(note)
        entries = [planned.entry(config) for config in terminal.track(planned.configs, "Tracing")]
        advice = (
            None if any(entry.fits for entry in entries) else show.nothing_fits(planned, entries)
        )
    if as_json:
        print(json.dumps([show.as_json(entry) for entry in entries], indent=2))
    else:
        show.print_plan(planned, entries)
    if advice:
        typer.echo(advice, err=as_json)
