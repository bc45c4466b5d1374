"""Time a traced operation for real, on tensors of just its sizes and strides.

A CPU's rate depends on those far more than a GPU's does: few rows do not fill its registers.
"""

import time
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sweeper.core.internals import Operator

_REPEATS = 3  # The first prepares the kernel and touches the memory.


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Call:
    operator: Operator
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, operator: Operator, arguments: Any, keywords: dict[str, Any]) -> "Call":
        named = tuple((name, _described(value)) for name, value in keywords.items())
        return cls(operator, _described(arguments), named)


@cache
def seconds_of(call: Call) -> float | None:
    """None if it cannot run on made-up values."""
    arguments = _made(call.arguments)
    keywords = {name: _made(value) for name, value in call.keywords}
    taken = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        try:
            call.operator(*arguments, **keywords)
        except (RuntimeError, IndexError):
            return None
        taken.append(time.perf_counter() - start)
    return min(taken)


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Layout(tuple(value.shape), value.stride(), value.dtype)
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else value


def _made(value: Any) -> Any:
    """Zeros are valid as indices too."""
    if isinstance(value, _Layout):
        last = sum((size - 1) * step for size, step in zip(value.shape, value.strides, strict=True))
        return torch.zeros(max(0, last) + 1, dtype=value.dtype).as_strided(
            value.shape, value.strides
        )
    return list(map(_made, value)) if isinstance(value, tuple) else value
