"""How a trial ends, and what else a worker reports. All are plain, picklable dataclasses."""

from dataclasses import dataclass, field, fields, replace
from typing import ClassVar, Literal, cast

from sweeper.core.measures import Cost, Loss

Phase = Literal["load", "adapters", "optimizer", "forward", "backward", "evaluation"]


@dataclass(frozen=True)
class Progress:
    """A sign of life from a running trial."""

    phase: Phase
    done: float  # of the trial, from 0 to 1
    step: int = 0  # the last that it has finished, and that step's loss
    loss: float = 0


@dataclass(frozen=True, kw_only=True)
class Completed(Loss, Cost):
    """The trial fitted, and all its numbers are finite."""

    reason: ClassVar[str] = ""

    @classmethod
    def of(cls, cost: Cost, loss: Loss) -> "Completed":
        return cls(**vars(cost), **vars(loss))

    def cost(self, number: int) -> Cost:
        """This half of trial `number`, for another trial to take."""
        source = number if self.speed_from_trial is None else self.speed_from_trial
        values = {part.name: getattr(self, part.name) for part in fields(Cost)}
        return replace(Cost(**values), speed_from_trial=source)

    def loss(self, number: int) -> Loss:
        values = {part.name: getattr(self, part.name) for part in fields(Loss)}
        return replace(Loss(**values), loss_from_trial=number)


@dataclass(frozen=True)
class OutOfMemory:
    phase: Phase
    detail: str
    external: bool = False  # the host's kill or another process, so it says little of the trial

    @property
    def reason(self) -> str:
        return f"out of memory in the {self.phase} phase: {self.detail}"

    @classmethod
    def from_reason(cls, reason: str) -> "OutOfMemory":
        phase, _, detail = reason.removeprefix("out of memory in the ").partition(" phase: ")
        return cls(cast(Phase, phase), detail)


@dataclass(frozen=True)
class PredictedOutOfMemory:
    """The trial was clearly too large, and never ran."""

    reason: str


@dataclass(frozen=True)
class Stopped:
    """The training diverged, or had no hope of catching up with a finished one."""

    reason: str
    train_losses: list[float] = field(default_factory=list)

    @property
    def diverged(self) -> bool:
        return self.reason.startswith("diverged")


@dataclass(frozen=True)
class Failed:
    """The worker crashed or hung."""

    reason: str


@dataclass(frozen=True)
class Interrupted:
    """Nothing was learnt, so this configuration is tried again."""

    reason: str = "the run was stopped"


Fault = OutOfMemory | Failed | Interrupted  # what may happen to any request to a worker
Outcome = Completed | PredictedOutOfMemory | Stopped | Fault


@dataclass(frozen=True)
class UntrainedLoss:
    """The untrained model's loss."""

    eval_loss: float
    bits_per_byte: float
    quantization: str
    token_accuracy: float
    exact_match: float
    score: float | None
    preference_accuracy: float | None
    preference_error: float | None
    chosen_loss: float | None
    path: str = ""  # for a model on the general path: in words, which of its parts are on
    flat: bool = True


@dataclass(frozen=True)
class Prediction:
    """Bytes at the moment of the peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    lower_bound: bool  # the trace could not follow the model to the end

    @property
    def total_bytes(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations
