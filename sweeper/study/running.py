"""A trial that is under way."""

from dataclasses import dataclass, field

from sweeper.core.knobs import TrialConfig
from sweeper.core.outcomes import Progress


@dataclass
class RunningTrial:
    """A worker's thread updates it, and the watcher's reads it."""

    number: int
    config: TrialConfig
    started: float
    share_of_goal: float | None = None
    is_longer: bool = False
    progress: Progress = field(default_factory=lambda: Progress("load", 0))
    losses: dict[int, float] = field(default_factory=dict)  # by step

    def advance(self, progress: Progress) -> None:
        self.progress = progress
        if progress.step:
            self.losses[progress.step] = progress.loss
