"""What the coordinator and its workers say to each other: plain, picklable dataclasses."""

from dataclasses import dataclass, field, fields, replace
from typing import Literal

from sweeper.data.example import Sample
from sweeper.knobs import TrialConfig

Phase = Literal["load", "adapters", "optimizer", "forward", "backward", "evaluation"]


@dataclass(frozen=True)
class ModelSource:
    name: str  # as the user wrote it
    location: str  # a hub id or an absolute folder
    revision: str | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class ModelFacts:
    """What a model's configuration tells, without its weights."""

    source: ModelSource  # its revision is now a hub commit, or a folder's fingerprint
    architecture: str
    fused: bool  # the fused layers are tested on this architecture
    softcapped_attention: bool
    has_sdpa: bool
    can_checkpoint: bool
    max_positions: int | None
    vocabulary_size: int
    has_tokenizer: bool
    adaptable: tuple[str, ...]  # paths of the modules that an adapter can attach to
    linear_layers: tuple[str, ...] = ()  # those that `all-linear` means
    stacked_experts: bool = False  # `all-linear` adapts these too, as parameters and not as layers
    overflows_fp16: bool = False

    @property
    def attention_layers(self) -> list[str]:
        return [path for path in self.linear_layers if is_attention(path)]


def is_attention(path: str) -> bool:
    return any(sign in path.lower() for sign in ("attn.", "attention."))


@dataclass(frozen=True)
class Progress:
    phase: Phase
    done: float  # of the trial, from 0 to 1


@dataclass(frozen=True, kw_only=True)
class Speed:
    tokens_per_second: float  # on the machine as it is when the yardstick takes `yardstick_seconds`
    tokens_per_second_error: float
    # Studies of format 1 have neither of these.
    uncorrected_tokens_per_second: float | None = None
    yardstick_seconds: float | None = None

    @property
    def is_reliable(self) -> bool:
        """Another trial may take this speed only if its error is at most a tenth of it."""
        return self.tokens_per_second_error <= self.tokens_per_second / 10


@dataclass(frozen=True, kw_only=True)
class Cost(Speed):
    peak_memory_bytes: int
    reserved_memory_bytes: int | None = None
    speed_from_trial: int | None = None


@dataclass(frozen=True, kw_only=True)
class Loss:
    eval_loss: float
    bits_per_byte: float
    train_losses: list[float]
    loss_from_trial: int | None = None


@dataclass(frozen=True, kw_only=True)
class Completed(Loss, Cost):
    @classmethod
    def of(cls, cost: Cost, loss: Loss) -> "Completed":
        return cls(**vars(cost), **vars(loss))

    def cost(self, number: int) -> Cost:
        """This half of trial `number`, for another trial to take."""
        source = number if self.speed_from_trial is None else self.speed_from_trial
        values = {it.name: getattr(self, it.name) for it in fields(Cost)}
        return replace(Cost(**values), speed_from_trial=source)

    def loss(self, number: int) -> Loss:
        values = {it.name: getattr(self, it.name) for it in fields(Loss)}
        return replace(Loss(**values), loss_from_trial=number)


@dataclass(frozen=True)
class OutOfMemory:
    phase: Phase
    detail: str
    external: bool = False  # the host's kill or another process, so it says little of the trial


@dataclass(frozen=True)
class PredictedOutOfMemory:
    reason: str


@dataclass(frozen=True)
class Stopped:
    reason: str
    train_losses: list[float]


@dataclass(frozen=True)
class Failed:
    reason: str


@dataclass(frozen=True)
class Interrupted:
    """Nothing was learnt, so this configuration is tried again."""

    reason: str = "the run was stopped"


Outcome = Completed | OutOfMemory | PredictedOutOfMemory | Stopped | Failed | Interrupted


@dataclass(frozen=True)
class Baseline:
    """The untrained model's loss."""

    eval_loss: float
    bits_per_byte: float
    quantization: str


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


@dataclass(frozen=True)
class Rival:
    """A complete trial that a running one is compared with."""

    number: int
    result: Completed
    same_cost: bool  # They differ in nothing that bears on speed or memory.
    may_stop_it: bool  # early stopping is on, and their curves are comparable

    def can_stop(self, cost: Cost) -> bool:
        """Only a trial that is as fast and as small can keep another off the frontier."""
        as_cheap = (
            self.result.is_reliable
            and self.result.peak_memory_bytes <= cost.peak_memory_bytes
            and self.result.tokens_per_second >= cost.tokens_per_second
        )
        return self.may_stop_it and (self.same_cost or as_cheap)


@dataclass(frozen=True)
class Job:
    config: TrialConfig
    source: ModelSource
    sample: Sample
    train_examples: int
    seed: int
    memory_limit_bytes: int
    cost: Cost | None = None  # if known, the probe and the timing are skipped
    loss: Loss | None = None  # if known, training and evaluation are skipped
    rivals: list[Rival] = field(default_factory=list)
    yardstick_seconds: float | None = None  # the pace that the study states its speeds at
