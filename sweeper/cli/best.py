"""`sweeper best`."""

import json

from sweeper.cli import options
from sweeper.reporting import reasons
from sweeper.reporting.cautions import cautions, loss_given_up
from sweeper.reporting.summary import print_recommendation
from sweeper.reporting.terminal import Terminal
from sweeper.reporting.words import command, settings
from sweeper.study.folder import open_study


def best(
    folder: options.Study,
    trial: options.Trial = None,
    prefer: options.Prefer = None,
    max_memory: options.MaxMemory = None,
    max_loss: options.MaxLoss = None,
    as_json: options.Json = False,
) -> None:
    """Pick a trial: the best for the study's goal, or one from its frontier."""
    pick, study = options.pick(trial, prefer, max_memory, max_loss), open_study(folder)
    chosen, found = pick.of(study), pick.recommendation(study)
    if as_json:
        print(json.dumps(reasons.pick_row(study, pick), indent=2))
        return
    if found:
        print_recommendation(study, found)
        print()
    else:
        print(f"Trial {chosen.number}")
        numbers = reasons.short_trials_numbers(study, chosen)
        for block in (settings(chosen.config, study.varied), numbers):
            print("".join(f"  {name}: {value}\n" for name, value in block.items()))
    print(f"Next: {command('train', folder, '--trial', chosen.number, '--out', 'model')}")
    for caution in [*loss_given_up(study, pick), *cautions(study, [chosen])]:
        Terminal().warn(caution)
