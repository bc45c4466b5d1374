"""Choose one trial from a study's frontier."""

import math
from dataclasses import dataclass

from sweeper.core.errors import InputError, NoResultError, suggest
from sweeper.core.measures import EVAL_LOSS, MEMORY, SPEED, Measure
from sweeper.core.sharing import loss_key
from sweeper.core.units import format_size
from sweeper.study.recommendation import Recommendation, recommend
from sweeper.study.study import Study
from sweeper.study.trial import Trial

PREFERENCES = ("goal", "balanced", "speed", "memory", "loss")


@dataclass(frozen=True)
class Pick:
    """What the user asks for: one trial by its number, or a preference within limits."""

    trial: int | None = None
    prefer: str | None = None
    max_memory: int | None = None
    max_loss: float | None = None

    def __post_init__(self) -> None:
        if self.prefer not in (None, *PREFERENCES):
            raise InputError(f"Cannot prefer {self.prefer!r}. {suggest(self.prefer, PREFERENCES)}")
        if self.trial is not None and {self.prefer, self.max_memory, self.max_loss} != {None}:
            raise InputError("Name a trial, or give a preference and limits, but not both.")

    def of(self, study: Study) -> Trial:
        if self.trial is not None:
            return _numbered(study, self.trial)
        if not study.frontier:
            raise NoResultError("No trial of this study has completed.")
        if found := self.recommendation(study):
            return found.trial
        scores = {each.noun: _scores(study, each) for each in study.manifest.objectives}

        def rank(trial: Trial) -> tuple[float, ...]:
            """By the preferred objective, then by the worst one, then by the next worst."""
            own = {noun: by_trial[trial.number] for noun, by_trial in scores.items()}
            worst_first = sorted(own.values(), reverse=True)
            return own.get(self.prefer or "", 0), *worst_first, SPEED.badness(trial.result)

        return min(self._within_limits(study, study.frontier), key=rank)

    def recommendation(self, study: Study) -> Recommendation | None:
        """The pick with its reasons, if it is made for the study's goal."""
        if self.prefer == "goal" and not study.manifest.goal:
            raise InputError(
                "This study has no goal. Add `goal: {}` to its space, and run it anew."
            )
        is_for_goal = study.manifest.goal and self.trial is None and self.prefer in (None, "goal")
        if not (is_for_goal and study.complete):
            return None
        return recommend(study, self._within_limits(study, _inside(study, study.complete)))

    def _within_limits(self, study: Study, trials: list[Trial]) -> list[Trial]:
        loss = EVAL_LOSS if study.manifest.pairs else study.manifest.loss
        if self.max_memory is not None:
            least = min(MEMORY.of(trial.result) for trial in trials)
            trials = [trial for trial in trials if MEMORY.of(trial.result) <= self.max_memory]
            if not trials:
                raise NoResultError(
                    f"No trial fits in {format_size(self.max_memory)}. "
                    f"The smallest needs {format_size(least)}."
                )
        if self.max_loss is not None:
            lowest = min(loss.of(trial.result) for trial in trials)
            trials = [trial for trial in trials if loss.of(trial.result) <= self.max_loss]
            if not trials:
                which = "trial" if self.max_memory is None else "trial that fits"
                raise NoResultError(
                    f"No {which} has {loss.name} of {self.max_loss:g} or less. "
                    f"The lowest is {lowest:.4f}."
                )
        return trials


def _inside(study: Study, trials: list[Trial]) -> list[Trial]:
    """Those that the present space allows, if there are any."""
    return [trial for trial in trials if trial.number not in study.manifest.outside] or trials


def _numbered(study: Study, number: int) -> Trial:
    found = next((trial for trial in study.trials if trial.number == number), None)
    if found and found.is_complete:
        return found
    fault = f"Trial {number} is {found.state}, not complete" if found else f"No trial is {number}"
    numbers = ", ".join(str(trial.number) for trial in study.frontier) or "none"
    raise InputError(f"{fault}. The frontier's trials are: {numbers}.")


def _scores(study: Study, measure: Measure) -> dict[int, float]:
    """By trial, from 0 for the frontier's best to 1 for its worst."""
    if measure is study.manifest.loss:
        values = _losses_ranked_by_finalists(study)
    else:
        values = _levelled_within_error(study.frontier, measure)
    best, worst = min(values.values()), max(values.values())
    return {number: (value - best) / (worst - best or 1) for number, value in values.items()}


def _levelled_within_error(trials: list[Trial], measure: Measure) -> dict[int, float]:
    """A trial whose error bar touches that of a better one counts as just as good."""
    values, leader, reach = {}, 0.0, -math.inf
    for trial in sorted(trials, key=lambda trial: measure.badness(trial.result)):
        value, error = measure.badness(trial.result), measure.error_of(trial.result)
        if value - error > reach:
            leader, reach = value, value + error
        values[trial.number] = leader
    return values


def _losses_ranked_by_finalists(study: Study) -> dict[int, float]:
    """If two settings were both trained for longer, the longer result ranks them.

    They exchange their short losses to that end, so that every loss stays on one scale.
    """
    loss = study.manifest.loss
    short = {loss_key(trial.config): loss.of(trial.result) for trial in study.frontier}
    longest = max((trial.share_of_goal or 0 for trial in study.finalists), default=0)
    longer = {
        loss_key(trial.config): loss.of(trial.result) if trial.is_complete else math.inf
        for trial in study.finalists
        if (trial.share_of_goal or 0) == longest
        if loss_key(trial.config) in short and trial.state in ("complete", "stopped")
    }
    places = sorted(short[key] for key in longer)
    ranked = dict(zip(sorted(longer, key=longer.__getitem__), places, strict=True))
    # A finalist that diverged is worse than any trial.
    ranked |= {key: 2 * max(short.values()) for key in longer if longer[key] == math.inf}
    return {
        trial.number: ranked.get(loss_key(trial.config), loss.of(trial.result))
        for trial in study.frontier
    }
