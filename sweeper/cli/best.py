"""`sweeper best`."""

import json

from sweeper.cli import options
from sweeper.reporting.cautions import cautions
from sweeper.reporting.terminal import Terminal
from sweeper.reporting.words import command, labelled_numbers, settings
from sweeper.results.tables import open_study


def best(
    folder: options.Study,
    trial: options.Trial = None,
    prefer: options.Prefer = None,
    max_memory: options.MaxMemory = None,
    max_loss: options.MaxLoss = None,
    as_json: options.Json = False,
) -> None:
    """Pick a trial from the frontier."""
    pick, study = options.pick(trial, prefer, max_memory, max_loss), open_study(folder)
    chosen = pick.of(study)
    if as_json:
        print(json.dumps(study.row(chosen), indent=2))
        return
    print(f"Trial {chosen.number}")
    for block in (settings(chosen.config, study.searched), labelled_numbers(study, chosen)):
        print("".join(f"  {name}: {value}\n" for name, value in block.items()))
    print(f"Next: {command('train', folder, '--trial', chosen.number, '--out', 'model')}")
    for caution in cautions(study, [chosen]):
        Terminal().warn(caution)
