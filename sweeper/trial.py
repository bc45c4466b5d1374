"""What the coordinator and its workers say to each other: plain, picklable dataclasses."""

from dataclasses import dataclass, field
from typing import Literal

from sweeper.data.example import Sample
from sweeper.knobs import TrialConfig

Phase = Literal["load", "adapters", "optimizer", "forward", "backward", "evaluation"]


@dataclass(frozen=True)
class Device:
    type: Literal["cpu", "cuda"]
    name: str
    total_bytes: int
    free_bytes: int
    capability: float = 0
    native_bf16: bool = False
    triton_fault: str | None = None  # why Triton cannot run here, if it cannot
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelSource:
    name: str  # as the user wrote it
    location: str  # a hub id or an absolute folder
    revision: str | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class ModelFacts:
    """What a model's configuration tells, without its weights."""

    source: ModelSource  # a hub model's revision is now a commit
    architecture: str
    fused: bool  # the fused layers are tested on this architecture
    softcapped_attention: bool
    has_sdpa: bool
    can_checkpoint: bool
    max_positions: int | None
    vocabulary_size: int
    adaptable: tuple[str, ...]  # paths of the modules that an adapter can attach to


@dataclass(frozen=True)
class Job:
    config: TrialConfig
    source: ModelSource
    sample: Sample
    seed: int
    memory_limit_bytes: int


@dataclass(frozen=True)
class Progress:
    phase: Phase
    done: float  # of the trial, from 0 to 1


@dataclass(frozen=True)
class Completed:
    tokens_per_second: float
    peak_memory_bytes: int
    eval_loss: float
    bits_per_byte: float
    train_losses: list[float]
    reserved_memory_bytes: int | None = None


@dataclass(frozen=True)
class OutOfMemory:
    phase: Phase
    detail: str


@dataclass(frozen=True)
class Stopped:
    reason: str
    train_losses: list[float]


@dataclass(frozen=True)
class Failed:
    reason: str


@dataclass(frozen=True)
class Interrupted:
    """The run was stopped, so this configuration is tried again."""


Outcome = Completed | OutOfMemory | Stopped | Failed | Interrupted


@dataclass(frozen=True)
class Baseline:
    """The untrained model's loss."""

    eval_loss: float
    bits_per_byte: float
    quantization: str
