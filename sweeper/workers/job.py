"""What a worker needs to run one trial. Nothing here imports torch."""

from dataclasses import dataclass, field
from pathlib import Path

from sweeper.core.knobs import TrialConfig
from sweeper.core.measures import Cost, Loss
from sweeper.core.models import ModelSource
from sweeper.core.outcomes import Completed
from sweeper.core.scorer import Scorer
from sweeper.data.example import Sample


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
    """One trial's configuration and examples, with what is already known of its result."""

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
    metric: str = "eval_loss"  # the goal's
    scorer: Scorer | None = None  # if given, answers are generated for it
    keep_in: Path | None = None  # a folder for the weights of a full-length training
