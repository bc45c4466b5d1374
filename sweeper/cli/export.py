"""`sweeper export`."""

from typing import Annotated, Literal

import typer

from sweeper.cli import options
from sweeper.devices.kinds import HOST
from sweeper.exporting.export import export as configuration
from sweeper.reporting.terminal import Terminal
from sweeper.study.picked import PickedTrial
from sweeper.workers.temporary import temporary_worker


def export(
    folder: options.Study,
    to: Annotated[Literal["trl", "axolotl"], typer.Option(case_sensitive=False)],
    trial: options.Trial = None,
    prefer: options.Prefer = None,
    max_memory: options.MaxMemory = None,
    max_loss: options.MaxLoss = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Print a pick as another tool's configuration."""
    pick = options.pick(trial, prefer, max_memory, max_loss)
    picked = PickedTrial.open(folder, pick, trust_remote_code)
    with Terminal() as terminal, temporary_worker(HOST) as ask:
        for move in picked.moves:
            terminal.say(move)
        terminal.status("Tokenizing the data, and predicting the stock path's peak")
        text = configuration(picked, to, ask)
    print(text, end="")
