"""What finished trials already tell about a new one.

The knobs fall in three groups. Some change only speed and memory (`EXECUTION`), some only the loss,
and the rest both: those define a *family*. Within a family, a few trainings and a few probes give
the numbers of their whole product.
"""

from collections.abc import Sequence
from functools import lru_cache

from sweeper.knobs import KNOBS, Affects, TrialConfig
from sweeper.record import Record
from sweeper.trial import Completed

EXECUTION = [name for name, knob in KNOBS.items() if knob.affects == Affects.COST]
TUNING = [name for name, knob in KNOBS.items() if knob.affects == Affects.LOSS]
FAMILY = ["model", *(name for name, knob in KNOBS.items() if knob.affects == Affects.BOTH)]
Key = tuple[object, ...]


@lru_cache(maxsize=2**16)
def family(config: TrialConfig) -> Key:
    # Dropout costs the same at any rate.
    return tuple(
        bool(config.lora_dropout) if n == "lora_dropout" else getattr(config, n) for n in FAMILY
    )


@lru_cache(maxsize=2**16)
def execution(config: TrialConfig) -> Key:
    return tuple(getattr(config, name) for name in EXECUTION)


def cost_key(config: TrialConfig) -> Key:
    return family(config), execution(config), bool(config.max_grad_norm)


def shares_loss(config: TrialConfig) -> bool:
    """With dropout or int8, the loss depends on how the examples are batched."""
    return not config.lora_dropout and config.quantization != "int8"


@lru_cache(maxsize=2**16)
def loss_key(config: TrialConfig) -> Key:
    tuning = tuple(getattr(config, name) for name in TUNING)
    return (family(config), tuning) if shares_loss(config) else (config,)


class Known:
    """The trial that measured each loss and each cost."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.complete = [(it, it.outcome) for it in records if isinstance(it.outcome, Completed)]
        self.losses: dict[Key, tuple[Record, Completed]] = {}
        self.costs: dict[Key, tuple[Record, Completed]] = {}
        for record, outcome in self.complete:
            if outcome.loss_from_trial is None:
                self.losses.setdefault(loss_key(record.config), (record, outcome))
            earlier = self.costs.get(cost_key(record.config))
            if outcome.speed_from_trial is None and not (earlier and earlier[1].is_reliable):
                self.costs[cost_key(record.config)] = record, outcome

    @property
    def yardstick_seconds(self) -> float | None:
        """The first trial that is timed sets the pace that every later speed is stated at."""
        return next((it.yardstick_seconds for _, it in self.complete if it.yardstick_seconds), None)
