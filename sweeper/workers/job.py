"""What a worker needs to run one trial. Nothing here imports torch."""

from dataclasses import dataclass, field
from pathlib import Path

from sweeper.core.knobs import TrialConfig
from sweeper.core.measures import Cost, Loss
from sweeper.core.models import ModelSource
from sweeper.core.outcomes import Completed
from sweeper.core.scorer import Scorer
from sweeper.data.example import Example, Sample


@dataclass(frozen=True)
class Job:
    """One trial's configuration and examples, with what is already known of its result."""

    config: TrialConfig
    source: ModelSource
    sample: Sample
    seed: int
    memory_limit_bytes: int
    examples: list[Example] = field(default_factory=list)  # to train on, in order
    retained: list[Example] = field(default_factory=list)  # to mix in, in order
    cost: Cost | None = None  # if known, the probe and the timing are skipped
    loss: Loss | None = None  # if known, training and evaluation are skipped
    rivals: dict[int, Completed] = field(default_factory=dict)  # trials that may stop it, by number
    as_cheap: frozenset[int] = frozenset()  # those of them that have just its speed and memory
    yardstick_seconds: float | None = None  # the pace that the study states its speeds at
    metric: str = "eval_loss"  # the goal's
    scorer: Scorer | None = None  # if given, answers are generated for it
    untrained_quantization: str = "none"  # of the base that the study has scored
    study_id: str = ""
    folder: Path | None = None  # for its checkpoints, if they are to outlast the trial
    is_full_length: bool = False  # It is the training that `sweeper train` would run.
