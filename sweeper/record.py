"""A finished trial as the study stores it, and its row of trials.csv."""

from dataclasses import asdict, dataclass
from typing import Any

from sweeper.knobs import KNOBS, TrialConfig
from sweeper.trial import (
    Completed,
    Failed,
    Interrupted,
    Outcome,
    OutOfMemory,
    PredictedOutOfMemory,
    Stopped,
)

_STATES: dict[type[Outcome], str] = {
    Completed: "complete",
    OutOfMemory: "oom",
    PredictedOutOfMemory: "predicted_oom",
    Stopped: "stopped",
    Failed: "failed",
    Interrupted: "interrupted",
}
NUMBERS = ("tokens_per_second", "peak_memory_bytes", "eval_loss")
COLUMNS = (
    *("trial", "state", "model", *KNOBS, *NUMBERS, "pareto", "tokens_per_second_error"),
    *("bits_per_byte", "predicted_peak_memory_bytes", "loss_from_trial", "seconds", "reason"),
    *("speed_from_trial", "uncorrected_tokens_per_second", "yardstick_seconds"),
)


@dataclass(frozen=True)
class Record:
    number: int
    config: TrialConfig
    outcome: Outcome
    started: float  # seconds since the epoch
    seconds: float
    predicted_peak_memory_bytes: int | None = None

    @property
    def state(self) -> str:
        return _STATES[type(self.outcome)]

    @property
    def uses_budget(self) -> bool:
        return not isinstance(self.outcome, Interrupted | PredictedOutOfMemory)

    @property
    def reason(self) -> str | None:
        match self.outcome:
            case OutOfMemory(phase, detail):
                return f"out of memory in the {phase} phase: {detail}"
            case (
                Stopped(reason)
                | Failed(reason)
                | PredictedOutOfMemory(reason)
                | Interrupted(reason)
            ):
                return reason
        return None

    def row(self, pareto: bool) -> dict[str, Any]:
        known = {"trial": self.number, "state": self.state, "pareto": pareto}
        known |= vars(self.outcome) | self.config.values()
        known |= {"seconds": round(self.seconds, 2), "reason": self.reason}
        known["predicted_peak_memory_bytes"] = self.predicted_peak_memory_bytes
        return {column: known.get(column) for column in COLUMNS}

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"state": self.state}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Record":
        fields = dict(stored)
        state = fields.pop("state")
        kind = next(kind for kind, name in _STATES.items() if name == state)
        fields.update(config=TrialConfig(**stored["config"]), outcome=kind(**stored["outcome"]))
        return cls(**fields)
