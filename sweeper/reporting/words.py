"""Results in a few words."""

import shlex
from collections.abc import Iterable

from sweeper.core.knob import short_value
from sweeper.core.knobs import TrialConfig
from sweeper.core.measures import EVAL_LOSS, HIGHER, MEMORY, PREFERENCE_ACCURACY, SPEED, Measure
from sweeper.core.outcomes import Completed
from sweeper.core.sharing import loss_key
from sweeper.core.units import format_duration
from sweeper.study.study import Study
from sweeper.study.trial import Trial

RANKED_BY_ACCURACY = (
    "Losses under different values of dpo_beta or dpo_loss do not compare, so trials are ranked by "
    "held-out preference accuracy. The preference error is the rest of the pairs."
)


def command(*arguments: object) -> str:
    """A sweeper command to paste into a shell."""
    return shlex.join(["sweeper", *map(str, arguments)])


def length(share: float) -> str:
    return "all the rows" if share == 1 else f"{share:.0%} of the rows"


def result(trial: Trial, metric: Measure = EVAL_LOSS) -> str:
    outcome = trial.outcome
    if not isinstance(outcome, Completed):
        return outcome.reason if trial.state == "oom" else f"{trial.state}: {outcome.reason}"
    speed, memory, loss = (measure.text(outcome) for measure in (SPEED, MEMORY, EVAL_LOSS))
    shared = "" if outcome.loss_from_trial is None else f" (from #{outcome.loss_from_trial})"
    if metric.better != HIGHER and outcome.preference_accuracy is not None:
        metric = PREFERENCE_ACCURACY
    if metric.better == HIGHER and getattr(outcome, metric.name) is not None:
        loss += f", {metric.label} {metric.text(outcome)}"
    return f"{speed}{SPEED.unit}, {memory}, loss {loss}{shared}"


def settings(config: TrialConfig, knobs: Iterable[str]) -> dict[str, str]:
    values = config.values()
    return {knob: short_value(values[knob]) for knob in knobs if values[knob] is not None}


def labelled_numbers(study: Study, trial: Trial) -> dict[str, str]:
    loss = study.manifest.loss
    lines = {each.label: each.text(trial.result) + each.unit for each in study.manifest.objectives}
    if untrained := study.manifest.baselines.get(trial.config.model):
        lines["untrained"] = loss.format(untrained[loss.name])
    if trial.result.preference_accuracy is not None:
        lines[PREFERENCE_ACCURACY.label] = PREFERENCE_ACCURACY.text(trial.result)
    for finalist in study.finalists:
        if loss_key(finalist.config) == loss_key(trial.config):
            share = finalist.share_of_goal
            label = f"on {length(share)}" if share else "as a finalist"
            lines[label] = loss.text(finalist.result) if finalist.is_complete else finalist.state
    seconds = study.expected_seconds(trial) / trial.config.epochs
    return lines | {"one epoch": f"about {format_duration(seconds)}"}
