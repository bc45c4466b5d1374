"""The requests that a worker serves, and the envelope of its replies."""

from dataclasses import dataclass
from pathlib import Path

from sweeper.data.example import Example
from sweeper.devices.device import Device
from sweeper.knobs import TrialConfig
from sweeper.spec.schema import Spec
from sweeper.trial import Job, ModelSource


@dataclass(frozen=True)
class Describe:
    """Replies with the `Device`."""


@dataclass(frozen=True)
class Prepare:
    """Replies with the model's `ModelFacts` and the `Sample` in its tokens."""

    spec: Spec
    source: ModelSource
    timed_steps: int = 1
    read_weights: bool = True  # to see whether the model has learnt the token that ends a turn


@dataclass(frozen=True)
class Glance:
    """Replies with the first source's `Shape`, and whether the model has a chat template."""

    spec: Spec
    source: ModelSource


@dataclass(frozen=True)
class TakeSurvey:
    """Replies with a `Survey` of the data in the model's tokens."""

    spec: Spec
    source: ModelSource
    dump: Path | None = None  # a file to write every train example to
    read_weights: bool = True


@dataclass(frozen=True)
class WriteTokens:
    """Writes the tokenized data into the folder, for another trainer."""

    spec: Spec
    source: ModelSource
    folder: Path


@dataclass(frozen=True)
class Examine:
    """Replies with the `ModelFacts`."""

    source: ModelSource


@dataclass(frozen=True)
class Predict:
    """Replies with a `Prediction` for the device, which need not be the worker's own."""

    source: ModelSource
    config: TrialConfig
    device: Device
    longest: list[Example]
    held_out: list[Example]
    stock_optimizer: bool = False  # as another trainer would step bf16 weights


@dataclass(frozen=True)
class RunTrial:
    """Replies with an `Outcome`."""

    job: Job


@dataclass(frozen=True)
class RunBaseline:
    """Replies with a `Baseline`, or the `Outcome` that prevented one."""

    job: Job


Task = Examine | Glance | Prepare | TakeSurvey | WriteTokens | Predict | RunTrial | RunBaseline
Request = Describe | Task


@dataclass(frozen=True)
class Reply:
    value: object
    healthy: bool = True  # if not, the process is replaced before its next request
