"""A trial, whether it is planned, running or over, and its stored form."""

from dataclasses import asdict, dataclass, field
from typing import get_args

from sweeper.core.files import Json
from sweeper.core.knobs import TrialConfig
from sweeper.core.outcomes import (
    Completed,
    Interrupted,
    Outcome,
    OutOfMemory,
    PredictedOutOfMemory,
    Running,
    Stopped,
)

OUTCOMES = {kind.state: kind for kind in get_args(Outcome)}


@dataclass(frozen=True)
class Trial:
    """One training of one configuration, at one length."""

    number: int
    config: TrialConfig
    outcome: Outcome = field(default_factory=Running)
    started: float = 0  # seconds since the epoch
    seconds: float = 0
    predicted_peak_memory_bytes: int | None = None
    # Of the goal's rows. Without a goal it is a multiple of `budget.train_examples`.
    fraction: float = 1
    # A longer training has its short trial's `number`, and this one in Optuna's study of them.
    longer: int | None = None
    point: Json = field(default_factory=dict)  # its knobs as the space writes them, such as `auto`

    @property
    def state(self) -> str:
        return self.outcome.state

    @property
    def is_longer(self) -> bool:
        return self.longer is not None

    @property
    def was_killed(self) -> bool:
        """By the host or for another process's memory, which says little of the trial."""
        return isinstance(self.outcome, OutOfMemory) and self.outcome.external

    @property
    def is_complete(self) -> bool:
        return isinstance(self.outcome, Completed)

    @property
    def result(self) -> Completed:
        """The numbers of a trial that is complete."""
        assert isinstance(self.outcome, Completed)
        return self.outcome

    @property
    def train_losses(self) -> list[float]:
        return self.outcome.train_losses if isinstance(self.outcome, Completed | Stopped) else []

    @property
    def has_diverged(self) -> bool:
        return isinstance(self.outcome, Stopped) and self.outcome.diverged

    @property
    def has_trained(self) -> bool:
        """It made a training of its own, and did not take another trial's loss."""
        return self.state == "stopped" or (self.is_complete and self.result.loss_from_trial is None)

    @property
    def uses_budget(self) -> bool:
        return not isinstance(self.outcome, Interrupted | PredictedOutOfMemory)

    def to_json(self) -> Json:
        """If it is read back while it says that it runs, whatever ran it is dead."""
        outcome = Interrupted() if isinstance(self.outcome, Running) else self.outcome
        parts = {"config": asdict(self.config), "outcome": asdict(outcome), "state": outcome.state}
        return vars(self) | parts

    @classmethod
    def from_json(cls, stored: Json) -> "Trial":
        values = dict(stored)
        values["outcome"] = OUTCOMES[values.pop("state")](**stored["outcome"])
        values["config"] = TrialConfig(**stored["config"])
        return cls(**values)
