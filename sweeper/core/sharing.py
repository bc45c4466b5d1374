"""Which configurations have the same speed and memory.

Recipes that differ only in knobs such as the learning rate are one *family*, and share each
execution's speed and memory.
"""

import math
from dataclasses import replace
from functools import lru_cache

from sweeper.core.knob import Affects
from sweeper.core.knobs import EXECUTION, KNOBS, Recipe, TrialConfig, defaults

TUNING = [name for name, knob in KNOBS.items() if knob.affects == Affects.LOSS]
FAMILY = ["model", *(name for name, knob in KNOBS.items() if knob.affects == Affects.BOTH)]
ROOM = 0.95  # of the memory limit. The rest is left for fragmentation and for other programs.
Key = tuple[object, ...]
GROWING = [name for name, knob in KNOBS.items() if knob.grows_memory]
_OF_THE_BATCH = [name for name in GROWING if name in EXECUTION]
_ON_OR_OFF = [name for name, knob in KNOBS.items() if knob.costs_same_unless_zero]


@lru_cache(maxsize=2**16)
def family(recipe: Recipe) -> Key:
    values = [getattr(recipe, name) for name in FAMILY if name not in _ON_OR_OFF]
    switches = [bool(getattr(recipe, name)) for name in _ON_OR_OFF]
    return (*values, *switches)


@lru_cache(maxsize=2**16)
def cost_key(config: TrialConfig) -> Key:
    return family(config), config.execution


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
