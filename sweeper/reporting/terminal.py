"""Progress on stderr: a live bar in a terminal, and plain timestamped lines anywhere else."""

import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Column

from sweeper.core import outcomes
from sweeper.core.knobs import TrialConfig, describe
from sweeper.core.masking import redact
from sweeper.core.units import format_duration
from sweeper.reporting.words import length, result
from sweeper.study.running import RunningTrial
from sweeper.study.study import Study
from sweeper.study.trial import Trial

T = TypeVar("T")
_LINE_SECONDS = 60
_STYLES = {"complete": "", "failed": "red"}


class Terminal:
    """All that a command says while it works."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, quiet=quiet
        )
        self._next_line, self.last_line, self._status = 0.0, time.monotonic(), "Starting"
        self.running: list[RunningTrial] = []
        self._bar = Progress(
            SpinnerColumn(),
            BarColumn(20),
            TextColumn("{task.fields[left]}"),
            TextColumn(
                "{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True)
            ),
            console=self._console,
            transient=True,
            expand=True,
            refresh_per_second=2,  # On a CPU, drawing takes time from the trial.
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None, left="")
        self._study: Study | None = None  # as it began
        self._total = self._done = self._running = 0.0  # of the budget
        self._seconds, self._deadline, self._trial_start = 0.0, float("inf"), 0.0

    def __enter__(self) -> "Terminal":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def say(self, text: str, style: str = "") -> None:
        if not self._console.is_terminal:
            text = f"{datetime.now():%Y-%m-%d %H:%M:%S} {text}"
        self.last_line = time.monotonic()
        self._console.print(redact(text), style=style, soft_wrap=True)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}", "yellow")

    def doing(self) -> list[str]:
        """A line for each running trial, or else the latest status."""
        lines = []
        for trial in list(self.running):
            knobs = describe(trial.config, self._study.varied if self._study else ())
            knobs += " (a longer training)" if trial.is_longer else ""
            now, took = trial.progress, format_duration(time.time() - trial.started)
            stage = f"{now.done:.0%} done, loss {now.loss:.4f}" if now.step else "measuring"
            lines.append(f"#{trial.number} {knobs}: {stage} after {took}")
        return lines or [redact(self._status)]

    def repeat(self, lines: list[str]) -> None:
        """A terminal has its live bar instead."""
        for line in [] if self._console.is_terminal else lines:
            self.say(line)

    def status(self, text: str) -> None:
        self._status = text
        self._bar.update(self._task, description=text)
        if not self._console.is_terminal:
            self.say(text)

    def track(self, items: Sequence[T], text: str) -> Iterator[T]:
        self.status(f"{text} {len(items)} configurations")
        for done, item in enumerate(items):
            self._bar.update(self._task, total=len(items), completed=done)
            yield item

    def count(self, done: int, total: int, text: str) -> None:
        self._bar.update(self._task, total=total, completed=done, left=f"{done:,}/{total:,}")
        if self._console.is_terminal:
            self.status(text)
        elif time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _LINE_SECONDS
            self.say(f"Step {done:,} of {total:,}: {text}")

    def begin_study(self, study: Study, deadline: float) -> None:
        """The bar counts trials, or under a goal full trainings."""
        self._study, self._deadline, budget = study, deadline, study.manifest.space["budget"]
        self._total = budget["full_trainings"] if study.manifest.goal else budget["trials"]
        for trial in (*study.trials, *study.finalists):
            self._count(trial, is_longer=trial in study.finalists)
        self._bar.update(self._task, total=self._total, completed=self._done)
        if self._done:
            unit = "full trainings" if study.manifest.goal else "trials"
            self.say(f"Going on with the study: {self._fraction(' of ')} {unit} are done")

    def begin_trial(self, number: int, config: TrialConfig, longer: float | None = None) -> None:
        """`longer` is the share of the goal that an earlier trial now trains on."""
        assert self._study
        self._trial_start, share = time.monotonic(), longer or self._study.manifest.trial_share
        self._running = self._study.work(config, share) if share else 1
        what = f"#{number} {describe(config, self._study.varied)}"
        if longer:
            self.status(f"Training {what} on {length(longer)}")
        else:
            self._bar.update(self._task, description=what)

    def follow(self, trial: RunningTrial) -> Callable[[outcomes.Progress], None]:
        """Returns what its worker reports to."""
        self.running = [*self.running, trial]

        def report(progress: outcomes.Progress) -> None:
            trial.advance(progress)
            if not trial.is_longer or trial.share_of_goal:  # A finalist is outside the budget.
                self._advance(progress)

        return report

    def forget(self, started: float) -> None:
        self.running = [trial for trial in self.running if trial.started != started]

    def _advance(self, progress: outcomes.Progress) -> None:
        done, now = self._done + self._running * progress.done, time.monotonic()
        left = self._fraction("/")
        if done:
            spent = self._seconds + (now - self._trial_start if progress.done else 0)
            seconds = min(spent / done * (self._total - done), self._deadline - now)
            left += f", {format_duration(max(0, seconds))} left"
        self._bar.update(self._task, completed=done, left=left)

    def end_trial(self, trial: Trial, is_longer: bool = False) -> None:
        assert self._study
        self._status = "Choosing the next trial"
        self._count(trial, is_longer)
        what = f"#{trial.number:<2} {describe(trial.config, self._study.varied)}"
        what += f" on {length(trial.share_of_goal or 1)}" if is_longer else ""
        took = f" in {format_duration(trial.seconds)}" if trial.seconds >= 0.5 else ""
        line = f"{what} -> {result(trial, self._study.manifest.metric)}{took}"
        self.say(line, _STYLES.get(trial.state, "dim"))

    def _count(self, trial: Trial, is_longer: bool) -> None:
        assert self._study
        if trial.share_of_goal:
            self._done += self._study.work(trial.config, trial.share_of_goal) * trial.has_trained
        elif trial.uses_budget and not is_longer:
            self._done += 1
        else:
            return
        self._seconds += trial.seconds

    def _fraction(self, over: str) -> str:
        return f"{round(self._done, 2):g}{over}{self._total:g}"
