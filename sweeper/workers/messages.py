"""The requests that a worker serves, and the envelope of its replies."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class RunTrial:
    """Replies with an `Outcome`."""

    job: Job


@dataclass(frozen=True)
class RunBaseline:
    """Replies with a `Baseline`, or the `Outcome` that prevented one."""

    job: Job


Request = Describe | Prepare | RunTrial | RunBaseline


@dataclass(frozen=True)
class Reply:
    value: object
    healthy: bool = True  # if not, the process is replaced before its next request
