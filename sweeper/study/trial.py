"""A finished trial, and its two stored forms: JSON in Optuna's database, and a row of a table."""

from dataclasses import asdict, dataclass, fields, replace

from sweeper.core.files import Json
from sweeper.core.knobs import KNOBS, WHEN_ABSENT, TrialConfig
from sweeper.core.measures import MEASURES
from sweeper.core.outcomes import (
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
_OUTCOMES = {state: kind for kind, state in _STATES.items()}
# Released columns keep their places, so a new knob or measure goes after them.
_RELEASED_COLUMNS = """
    trial state model batch_size effective_batch_size method lora_rank lora_alpha lora_dropout
    lora_targets lora_init quantization checkpointing learning_rate schedule warmup weight_decay
    max_grad_norm optimizer precision attention kernels padding_free tokens_per_second
    peak_memory_bytes eval_loss pareto tokens_per_second_error bits_per_byte
    predicted_peak_memory_bytes loss_from_trial seconds reason speed_from_trial
    uncorrected_tokens_per_second yardstick_seconds
"""
_MEASURED = [measure.name for measure in MEASURES if measure.in_tables]
COLUMNS = tuple(dict.fromkeys([*_RELEASED_COLUMNS.split(), *KNOBS, *_MEASURED, "share_of_goal"]))
_CURVES = ("train_losses", "example_nats", "example_scores")  # which the tables do not keep


@dataclass(frozen=True)
class Trial:
    """A configuration that was tried, and how that ended."""

    number: int
    config: TrialConfig
    outcome: Outcome
    started: float = 0  # seconds since the epoch, which the tables do not keep
    seconds: float = 0
    predicted_peak_memory_bytes: int | None = None
    share_of_goal: float | None = None  # of its rows, in a study that has a goal

    @property
    def state(self) -> str:
        return _STATES[type(self.outcome)]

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
    def curves(self) -> dict[str, list[float]]:
        return {name: found for name in _CURVES if (found := getattr(self.outcome, name, None))}

    @property
    def key(self) -> str:
        return key_of(self.number, self.share_of_goal)

    @property
    def has_trained(self) -> bool:
        """It made a training of its own, and did not take another trial's loss."""
        return self.state == "stopped" or (self.is_complete and self.result.loss_from_trial is None)

    @property
    def uses_budget(self) -> bool:
        return not isinstance(self.outcome, Interrupted | PredictedOutOfMemory)

    def to_row(self, pareto: bool) -> Json:
        cells = vars(self) | vars(self.outcome) | self.config.values()
        cells |= {"trial": self.number, "state": self.state, "pareto": pareto}
        cells |= {"seconds": round(self.seconds, 2), "reason": self.outcome.reason or None}
        return {column: cells.get(column) for column in COLUMNS}

    @classmethod
    def from_row(cls, row: Json, curves: Json) -> "Trial":
        """`row` holds only the cells that are filled."""
        kind, cells = _OUTCOMES[row["state"]], {"reason": ""} | row
        outcome: Outcome
        if kind is OutOfMemory:
            outcome = OutOfMemory.from_reason(row.get("reason", ""))
        else:
            outcome = kind(**_among(cells, kind))
        config = TrialConfig(**WHEN_ABSENT | _among(row, TrialConfig))
        trial = cls(row["trial"], config, outcome, **_among(row, cls))
        own = curves.get(trial.key, {})
        own = {"train_losses": own} if isinstance(own, list) else own  # as format 1 has it
        return replace(trial, outcome=replace(outcome, **_among(own, kind)))

    def to_json(self) -> Json:
        return asdict(self) | {"state": self.state}

    @classmethod
    def from_json(cls, stored: Json) -> "Trial":
        outcome = _OUTCOMES[stored["state"]](**stored["outcome"])
        parts: Json = {"config": TrialConfig(**WHEN_ABSENT | stored["config"]), "outcome": outcome}
        return cls(**_among(stored, cls) | parts)


def key_of(number: int, share_of_goal: float | None) -> str:
    """It tells the longer trainings of one trial apart."""
    return f"{number} {float(share_of_goal)}" if share_of_goal else str(number)


def _among(values: Json, kind: type) -> Json:
    """Those that are fields of that dataclass."""
    return {part.name: values[part.name] for part in fields(kind) if part.name in values}
