"""Measure the peak of live tensor memory, and enforce a limit, where no allocator does."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sweeper.core.internals import Operator, TorchDispatchMode
from sweeper.core.units import format_size


class StorageMeter(TorchDispatchMode):
    """Counts the storages that operators return, for as long as each lives.

    It gives a CPU the meter and the failure that CUDA's allocator gives a GPU. It slows every
    operator, so it is on for the probe and off for the timed steps.
    """

    def __init__(self, resident: Iterable[Tensor], limit_bytes: float = float("inf")) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        self._limit_bytes = limit_bytes
        self._live: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self.count(resident)

    def __torch_dispatch__(
        self, func: Operator, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if func is not torch.ops.aten.lift_fresh.default:  # which only wraps the host's arrays
            self.count(_flattened(result))
        return result

    def count(self, tensors: Iterable[object]) -> None:
        before = self.live_bytes
        for tensor in tensors:
            if isinstance(tensor, Tensor) and id(tensor.untyped_storage()) not in self._live:
                self._add(tensor.untyped_storage())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        if self.live_bytes > self._limit_bytes:
            raise torch.OutOfMemoryError(
                f"exhausted: asked for {format_size(self.live_bytes - before)} "
                f"with {format_size(before)} of {format_size(self._limit_bytes)} allocated"
            )

    def _add(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()

        def release(_: object) -> None:
            self.live_bytes -= size
            del self._live[key]

        self._live[key] = weakref.ref(storage, release)
        self.live_bytes += size


def _flattened(result: object) -> list[object]:
    if isinstance(result, tuple | list):
        return [leaf for part in result for leaf in _flattened(part)]
    return [result]
