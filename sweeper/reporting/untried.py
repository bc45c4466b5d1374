"""What a study has left untried, and how to try it."""

import math
from collections.abc import Iterator

from sweeper.core.knob import short_value
from sweeper.core.knobs import RECIPE, TrialConfig, describe
from sweeper.core.sharing import family
from sweeper.core.units import format_need
from sweeper.reporting.words import command
from sweeper.study import budget, prior
from sweeper.study.study import Study

_BRACKET = 3  # rates
_MOST_NAMED = 3  # settings that are predicted to fit


def untried(study: Study) -> str | None:
    """The listed values that no trial has had."""
    missing = dict(_missing(study))
    rates = {trial.config.learning_rate for trial in study.trials}
    names = [f"{name} {' or '.join(map(short_value, values))}" for name, values in missing.items()]
    if len(rates) == 1 and "learning_rate" in study.searched:
        names.append("another learning_rate")
    if study.manifest.baseline and not study.baseline:
        names.append("your baseline")
    if not names:
        return None
    # The search brackets the rate first, and tries the smallest corner too.
    trials = sum(map(len, missing.values())) + max(1, _BRACKET - len(rates)) + 2
    return f"{'; '.join(names)}. To try that: {to_go_on(study, trials)}"


def _missing(study: Study) -> Iterator[tuple[str, list[object]]]:
    """A batch size needs no trial of its own unless `budget.trials` has cut the study short."""
    spent, allowed, unit = study.budget
    is_cut_short = unit == "trials" and spent >= allowed
    for name in (name for name in study.searched if name in RECIPE or is_cut_short):
        tried = [
            t.point.get(name, getattr(t.config, name))
            for t in study.trials
            if t.state != "interrupted"
        ]
        applies = any(trial.config.values()[name] is not None for trial in study.trials)
        if applies and (
            left := [value for value in prior.listed(name, study.domains) if value not in tried]
        ):
            yield name, list(left)


def to_go_on(study: Study, short_trials: int = 0) -> str:
    """The command whose budget has room for that many more trials, and then a full training."""
    manifest = study.manifest
    if not manifest.goal:
        key, number = "trials", float(study.budget[0] + 2 * short_trials)
    else:
        trained = sum(trial.is_complete for trial in study.finalists)
        work = short_trials * manifest.first_fraction
        key, number = "full_trainings", math.ceil(2 * (study.work_done + work + 1)) / 2
        while budget.left_for_short_trials(number, study.work_done, trained) < work:
            number += 0.5
    if not manifest.command:
        return f"set budget.{key} to {number:g}, and run the study again"
    limit = []
    if manifest.goal and "trials" in manifest.space["budget"]:
        limit = ["--trials", str(len(study.trials) + 6 * max(1, short_trials))]
    return command(*manifest.command, f"--{key.replace('_', '-')}", f"{number:g}", *limit)


def predicted_to_fit(study: Study, limit_bytes: int) -> str | None:
    """Sizes that no trial has measured, the likely best first."""
    measured = {family(trial.config) for trial in study.complete}
    fitting = []
    for each in study.manifest.predicted:
        config = TrialConfig(**each["config"])
        if each["bytes"] <= limit_bytes and family(config) not in measured:
            knobs = [name for name in study.varied if name != "learning_rate"]
            fitting.append(f"{describe(config, knobs)} ({format_need(each['bytes'])})")
    if not fitting:
        return None
    return (
        f"Untried, and predicted to fit: {'; '.join(fitting[:_MOST_NAMED])}. To measure one, list "
        "its values in the space, and run the study again."
    )
