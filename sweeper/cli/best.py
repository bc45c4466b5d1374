"""`sweeper best`."""

import json

from sweeper.cli import options
from sweeper.reporting import reasons
from sweeper.reporting.cautions import cautions, loss_given_up
from sweeper.reporting.terminal import Terminal
from sweeper.reporting.untried import predicted_to_fit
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
    if pick.max_memory and (text := predicted_to_fit(study, pick.max_memory)):
        Terminal().say(text)
    chosen = pick.of(study)
    if as_json:
        print(json.dumps(reasons.pick_row(study, pick), indent=2))
        return
    if pick.is_for_goal(study):
        print(reasons.headline(study, chosen))
        print("".join(f"  {name}: {text}\n" for name, text in reasons.reasons(study, pick).items()))
    else:
        print(f"Trial {chosen.number}")
        numbers = reasons.short_trials_numbers(study, chosen)
        for block in (settings(chosen.config, study.varied), numbers):
            print("".join(f"  {name}: {value}\n" for name, value in block.items()))
    print(f"Next: {command('train', folder, '--trial', chosen.number, '--out', 'model')}")
    for caution in [*loss_given_up(study, pick), *cautions(study, [chosen])]:
        Terminal().warn(caution)
