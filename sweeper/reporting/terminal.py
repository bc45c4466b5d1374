"""Progress on stderr: a live bar in a terminal, and plain timestamped lines anywhere else."""

import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Column

from sweeper.core import outcomes
from sweeper.core.knobs import TrialConfig, describe
from sweeper.core.masking import redact
from sweeper.core.units import format_duration
from sweeper.reporting.words import result
from sweeper.results.trial import Trial

T = TypeVar("T")
_LINE_SECONDS = 60
_STYLES = {"complete": "", "failed": "red"}


class Terminal:
    """All that a command says while it works."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, quiet=quiet
        )
        self._next_line = 0.0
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
        self._searched: list[str] = []
        self._seconds: list[float] = []  # of each trial that used the budget
        self._total, self._deadline, self._trial_start = 0, float("inf"), 0.0

    def __enter__(self) -> "Terminal":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def say(self, text: str, style: str = "") -> None:
        if not self._console.is_terminal:
            text = f"{datetime.now():%Y-%m-%d %H:%M:%S} {text}"
        self._console.print(redact(text), style=style, soft_wrap=True)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}", "yellow")

    def status(self, text: str) -> None:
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

    def begin_study(
        self, searched: list[str], total: int, trials: Sequence[Trial], deadline: float
    ) -> None:
        self._searched, self._total, self._deadline = searched, total, deadline
        self._seconds = [trial.seconds for trial in trials if trial.uses_budget]
        self._bar.update(self._task, total=self._total, completed=len(self._seconds))
        if self._seconds:
            self.say(
                f"Going on with the study: {len(self._seconds)} of {self._total} trials are done"
            )

    def begin_trial(self, number: int, config: TrialConfig) -> None:
        self._trial_start = time.monotonic()
        self._bar.update(self._task, description=f"#{number} {describe(config, self._searched)}")

    def advance(self, progress: outcomes.Progress) -> None:
        done, now = len(self._seconds) + progress.done, time.monotonic()
        left = f"{len(self._seconds)}/{self._total}"
        if done:
            spent = sum(self._seconds) + (now - self._trial_start if progress.done else 0)
            seconds = min(spent / done * (self._total - done), self._deadline - now)
            left += f", {format_duration(max(0, seconds))} left"
        self._bar.update(self._task, completed=done, left=left)

    def end_trial(self, trial: Trial) -> None:
        if trial.uses_budget:
            self._seconds.append(trial.seconds)
        what = f"#{trial.number:<2} {describe(trial.config, self._searched)}"
        took = f" in {format_duration(trial.seconds)}" if trial.seconds >= 0.5 else ""
        line = f"{what} -> {result(trial)}{took}"
        self.say(line, _STYLES.get(trial.state, "dim"))
