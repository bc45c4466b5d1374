"""Choose one trial from a study's frontier."""

import math
from dataclasses import dataclass

from sweeper.errors import InputError, NoResultError, suggest
from sweeper.reporting.stored import StoredStudy, StoredTrial
from sweeper.search.sharing import Key, loss_key
from sweeper.units import format_size

PREFERENCES = ("balanced", "speed", "memory", "loss")


@dataclass(frozen=True)
class Pick:
    trial: int | None = None
    prefer: str | None = None
    max_memory: int | None = None
    max_loss: float | None = None

    def __post_init__(self) -> None:
        if self.prefer not in (None, *PREFERENCES):
            raise InputError(f"Cannot prefer {self.prefer!r}. {suggest(self.prefer, PREFERENCES)}")
        if self.trial is not None and {self.prefer, self.max_memory, self.max_loss} != {None}:
            raise InputError("Name a trial, or give a preference and limits, but not both.")

    def of(self, study: StoredStudy) -> StoredTrial:
        if self.trial is not None:
            return _numbered(study, self.trial)
        if not study.frontier:
            raise NoResultError("No trial of this study has completed.")
        scores = _scores(study)

        def rank(trial: StoredTrial) -> tuple[float, ...]:
            speed, memory, loss = own = scores[trial.number]
            first = {"speed": speed, "memory": memory, "loss": loss}.get(self.prefer or "", 0)
            return first, *sorted(own, reverse=True), -trial.numbers["tokens_per_second"]

        return min(self._within_limits(study), key=rank)

    def _within_limits(self, study: StoredStudy) -> list[StoredTrial]:
        trials, loss = study.frontier, study.manifest.loss_name
        if self.max_memory is not None:
            least = min(it.numbers["peak_memory_bytes"] for it in trials)
            trials = [it for it in trials if it.numbers["peak_memory_bytes"] <= self.max_memory]
            if not trials:
                raise NoResultError(
                    f"No trial fits in {format_size(self.max_memory)}. "
                    f"The smallest needs {format_size(least)}."
                )
        if self.max_loss is not None:
            lowest = min(it.numbers[loss] for it in trials)
            if not (trials := [it for it in trials if it.numbers[loss] <= self.max_loss]):
                which = "that fits " * (self.max_memory is not None)
                raise NoResultError(
                    f"No trial {which}has {loss} of {self.max_loss:g} or less. "
                    f"The lowest is {lowest:.4f}."
                )
        return trials


def _numbered(study: StoredStudy, number: int) -> StoredTrial:
    trial = next((it for it in study.trials if it.number == number), None)
    if trial and trial.numbers:
        return trial
    fault = f"Trial {number} is {trial.state}, not complete" if trial else f"No trial is {number}"
    numbers = ", ".join(str(it.number) for it in study.frontier) or "none"
    raise InputError(f"{fault}. The frontier's trials are: {numbers}.")


def _scores(study: StoredStudy) -> dict[int, tuple[float, ...]]:
    """Speed, memory and loss, each from 0 for the frontier's best to 1 for its worst."""
    trials = study.frontier
    memory = [it.numbers["peak_memory_bytes"] for it in trials]
    columns = [-speed for speed in _speeds(trials)], memory, _losses(study)
    scaled = [
        [(value - min(column)) / (max(column) - min(column) or 1) for value in column]
        for column in columns
    ]
    return dict(zip((it.number for it in trials), zip(*scaled, strict=True), strict=True))


def _speeds(trials: list[StoredTrial]) -> list[float]:
    """A trial whose error bar touches that of a faster one counts as just as fast."""
    speeds, leader, reach = {}, 0.0, math.inf
    for trial in sorted(trials, key=lambda it: -it.numbers["tokens_per_second"]):
        speed, error = trial.numbers["tokens_per_second"], trial.numbers["tokens_per_second_error"]
        if speed + error < reach:
            leader, reach = speed, speed - error
        speeds[trial.number] = leader
    return [speeds[it.number] for it in trials]


def _losses(study: StoredStudy) -> list[float]:
    """The finalists swap their short trials' losses into the order of their longer trainings.

    That lets those decide, and keeps every loss on the one scale of the short trials.
    """
    name = study.manifest.loss_name
    short = {loss_key(it.config): it.numbers[name] for it in study.frontier}
    longer: dict[Key, float] = {
        loss_key(it.config): it.numbers.get(name, math.inf)
        for it in study.finalists
        if loss_key(it.config) in short and it.state in ("complete", "stopped")
    }
    places = sorted(short[key] for key in longer)
    swapped = dict(zip(sorted(longer, key=longer.__getitem__), places, strict=True))
    # A finalist that diverged is worse than any trial.
    swapped |= {key: 2 * max(short.values()) for key, loss in longer.items() if loss == math.inf}
    return [swapped.get(loss_key(it.config), it.numbers[name]) for it in study.frontier]
