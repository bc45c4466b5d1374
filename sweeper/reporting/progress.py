"""How far a study has come, in words."""

from collections import Counter

from sweeper.study.status import State
from sweeper.study.study import Study

_ENDINGS: dict[State, str] = {
    "running": "is still running",
    "finished": "has finished",
    "stopped": "was stopped early",
    "out of time": "ran out of time",
    "failed": "was stopped by a fault",
    "cut off": "was cut off, as by a kill or a lost machine",
}


def how_far(study: Study, state: State | None) -> str:
    budget = study.manifest.space["budget"]
    if study.manifest.goal:
        done = f"{study.work_done:.2f} of {budget['full_trainings']:g} full trainings"
    else:
        done = f"{sum(trial.uses_budget for trial in study.trials)} of {budget['trials']} trials"
    if state is None:  # An earlier release kept no record of the ending.
        return f"The study has used {done}."
    advice = "" if state in ("running", "finished") else " The same command goes on with it."
    return f"The study {_ENDINGS[state]}, after {done}.{advice}"


def counts(study: Study) -> str:
    states = Counter(trial.state for trial in study.trials)
    return ", ".join(f"{count} {state}" for state, count in states.items())
