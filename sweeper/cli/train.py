"""`sweeper train`."""

import logging
import math
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from sweeper.cli import options
from sweeper.errors import InputError
from sweeper.files import locked
from sweeper.finetune import model_folder
from sweeper.finetune.journal import Journal
from sweeper.reporting.chosen import Chosen
from sweeper.reporting.terminal import Terminal
from sweeper.reporting.trained import print_trained
from sweeper.units import parse_duration
from sweeper.workers.local import trainer_environment
from sweeper.workers.stopping import Stop, StopSwitch

_RANKS = ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK")


def train(
    folder: options.Study,
    out: Annotated[Path, typer.Option(metavar="MODEL_DIR", help="Where the model is saved.")],
    epochs: Annotated[float, typer.Option(metavar="X", help="Passes over the data.")] = 1,
    merge: Annotated[bool, typer.Option("--merge", help="Save merged weights.")] = False,
    checkpoint_every: Annotated[str, typer.Option(metavar="TIME")] = "5m",
    trial: options.Trial = None,
    prefer: options.Prefer = None,
    max_memory: options.MaxMemory = None,
    max_loss: options.MaxLoss = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Train a pick on all the data and save it, or go on with that training."""
    if not 0 < epochs < math.inf:
        raise InputError(f"--epochs must be above 0, not {epochs:g}")
    try:
        seconds = parse_duration(checkpoint_every)
    except ValueError as error:
        raise InputError(f"--checkpoint-every {error}") from None
    pick = options.pick(trial, prefer, max_memory, max_loss)
    chosen = Chosen.open(folder, pick, trust_remote_code)
    out, switch = out.expanduser(), StopSwitch(None)
    leads = all(os.environ.get(name, "0") == "0" for name in _RANKS)
    Journal.read(out)  # before the lock makes a file there

    with locked(out) if leads else nullcontext(), Terminal(quiet=not leads) as terminal:
        journal = Journal.read(out)
        what = {"study": chosen.study.manifest.id, "trial": chosen.trial.number, "epochs": epochs}
        journal.hold_to(what, out)
        journal.check_checkpoint(out)
        if journal.saved and leads and model_folder.restore(out):
            merge = True
        for move in chosen.moves:
            terminal.say(move)
        terminal.status("Starting the trainer")
        os.environ.update({"TRANSFORMERS_VERBOSITY": "error"} | trainer_environment())
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)

        from sweeper.devices.opening import choose_backend, open_device
        from sweeper.finetune.team import Team

        team = Team(choose_backend(chosen.spec.device.type))  # which picks this process's GPU
        device = open_device(chosen.spec.device.type)

        from sweeper.finetune.final import FinalTraining, Order

        try:
            order = Order(chosen, out, epochs, merge, seconds)
            FinalTraining(order, journal, team, device, terminal).run(switch)
        except Stop:
            terminal.say(f"Stopped at step {journal.step:,}. The same command goes on from here.")
            raise typer.Exit(128 + (switch.signal or 15)) from None
    if leads:
        print_trained(chosen, journal, out)
