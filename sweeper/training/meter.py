"""Measure the peak of live tensor memory, and enforce the limit, on a GPU and on a CPU."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sweeper.units import format_size


class StorageMeter(TorchDispatchMode):
    """Counts the storages that operators return, for as long as each lives.

    It gives a CPU the meter and the failure that CUDA's allocator gives a GPU. It slows every
    operator, so it is on for the probe and off for the timed steps.
    """

    def __init__(self, resident: Iterable[Tensor], limit_bytes: float = float("inf")) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        self._limit_bytes = limit_bytes
        self._live: dict[int, weakref.ref[Any]] = {}
        self.count(resident)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not torch.ops.aten.lift_fresh.default:  # which only wraps the host's arrays
            self.count([result] if isinstance(result, Tensor) else tree_leaves(result))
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


def resident_tensors(model: Any) -> Iterator[Tensor]:
    """A model's weights and buffers, with the scales that bitsandbytes keeps beside them."""
    yield from model.parameters()
    yield from model.buffers()
    for module in model.modules():
        state = getattr(getattr(module, "weight", None), "quant_state", None)
        for owner in (state, getattr(state, "state2", None), getattr(module, "state", None)):
            attributes = getattr(owner, "__dict__", {}).values()
            yield from (value for value in attributes if isinstance(value, Tensor))


def limit_cuda_memory(limit_bytes: int) -> None:
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(min(1.0, limit_bytes / total))


def cuda_bytes(moment: str) -> int:
    """Tensor memory, `current` or at its `peak`.

    As requested, not as allocated: the allocator's rounding depends on what it has cached.
    """
    return torch.cuda.memory_stats().get(f"requested_bytes.all.{moment}", 0)
