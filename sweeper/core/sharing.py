"""Which configurations have the same loss, and which have the same speed and memory.

The knobs fall in three groups. Some change only speed and memory (`EXECUTION`), some only the loss
(`TUNING`), and the rest both: those define a *family*. Within a family, a few trainings and a few
probes give the numbers of their whole product.
"""

import math
from dataclasses import replace
from functools import lru_cache

from sweeper.core.knob import Affects
from sweeper.core.knobs import KNOBS, TrialConfig, defaults

EXECUTION = [name for name, knob in KNOBS.items() if knob.affects == Affects.COST]
TUNING = [name for name, knob in KNOBS.items() if knob.affects == Affects.LOSS]
FAMILY = ["model", *(name for name, knob in KNOBS.items() if knob.affects == Affects.BOTH)]
SETTING = [*FAMILY, *TUNING]  # all that bears on the loss
Key = tuple[object, ...]
GROWING = [name for name, knob in KNOBS.items() if knob.grows_memory]
_OF_THE_BATCH = [name for name in GROWING if name in EXECUTION]
_ON_OR_OFF = [name for name, knob in KNOBS.items() if knob.costs_same_unless_zero]


@lru_cache(maxsize=2**16)
def family(config: TrialConfig) -> Key:
    values = vars(config)
    return tuple(bool(values[name]) if name in _ON_OR_OFF else values[name] for name in FAMILY)


@lru_cache(maxsize=2**16)
def execution(config: TrialConfig) -> Key:
    return tuple(getattr(config, name) for name in EXECUTION)


@lru_cache(maxsize=2**16)
def cost_key(config: TrialConfig) -> Key:
    switches = tuple(bool(getattr(config, name)) for name in _ON_OR_OFF)
    return family(config), execution(config), switches


@lru_cache(maxsize=2**16)
def setting(config: TrialConfig) -> Key:
    """Equal for configurations that train alike, apart from the noise of dropout or rounding."""
    return tuple(getattr(config, name) for name in SETTING)


def needs_as_much_memory(config: TrialConfig, other: TrialConfig) -> bool:
    """True if `config` is `other` with a batch or a rank that is no smaller."""
    # A batch that fills its step meets no older gradients, so it may need less than a smaller one.
    is_one_batch = config.batch_size == config.effective_batch_size
    if is_one_batch and any(size(config, name) != size(other, name) for name in _OF_THE_BATCH):
        return False
    if any(size(config, name) < size(other, name) for name in GROWING):
        return False
    return _apart_from_size(config) == _apart_from_size(other)


def size(config: TrialConfig, name: str) -> float:
    value = getattr(config, name)
    return math.inf if isinstance(value, str) else value


@lru_cache(maxsize=2**16)
def _apart_from_size(config: TrialConfig) -> Key:
    return cost_key(replace(config, **defaults(GROWING)))


def shares_loss(config: TrialConfig) -> bool:
    """False if the loss depends on how the examples are batched, as it does with dropout."""
    return not any(knob.loss_follows_batch(getattr(config, name)) for name, knob in KNOBS.items())


@lru_cache(maxsize=2**16)
def loss_key(config: TrialConfig) -> Key:
    return setting(config) if shares_loss(config) else (config,)
