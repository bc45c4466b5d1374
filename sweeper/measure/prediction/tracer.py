"""The memory meter for fake tensors. It keeps the peak of each kind of operation apart.

The overall peak is not linear in a model's depth, since it can move from one place in the step to
another. The peak at each place is, so each can be extrapolated from two shallow models.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from sweeper.core.internals import (
    EFFICIENT_ATTENTION_BACKWARD,
    GROUPED_PRODUCT,
    ONEDNN_PRODUCT_AND_SUM,
    READ_SCALAR,
    DataDependentOutputException,
    Operator,
    returns_something,
)
from sweeper.core.outcomes import Phase
from sweeper.devices.cpu.backend import CpuBackend
from sweeper.devices.storage_meter import StorageMeter
from sweeper.measure.prediction.recall import recalled
from sweeper.models.loading import resident_tensors
from sweeper.training.trainer import Trainer

# By place in the step: the bytes of everything, of the weights, the gradients and the optimizer.
Peaks = dict[object, tuple[int, int, int, int]]
_WRAP = torch.ops.aten.lift_fresh.default  # The meter must know this one, to pass it over.
_PRODUCTS_INTO = {
    getattr(product, overload)
    for product in (torch.ops.aten.addmm, torch.ops.aten.baddbmm)
    for overload in ("out", "dtype_out")
}


def _attention_gradients(grad: Tensor, *inputs: Tensor, **_: object) -> tuple[Tensor | None, ...]:
    return *(x.new_empty(x.shape) for x in inputs[:3]), None


def _grouped_product(left: Tensor, right: Tensor, offs: Tensor, *_: object) -> Tensor:
    """Its size depends on how many tokens are routed, and not on where to."""
    groups = [len(offs)] if left.ndim == right.ndim == 2 else []
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


# torch's own shape functions for these always raise, take only bf16, and are missing, in turn.
_STAND_INS: dict[object, Any] = {
    EFFICIENT_ATTENTION_BACKWARD: _attention_gradients,
    GROUPED_PRODUCT: _grouped_product,
    ONEDNN_PRODUCT_AND_SUM: lambda _, added, *rest: added.new_empty(added.shape),
}


class Tracer(StorageMeter):
    """It also stands in for the operators that fake tensors run slowly or not at all."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(resident_tensors(trainer.model))
        self._weight_bytes = self.live_bytes
        self.count(trainer.loss.working_tensors)
        self._trainer = trainer
        self._sizes = [(p, p.nbytes) for p in trainer.parameters]
        self._stage, self._optimizer_bytes = 0, 0
        self._previous: object = None
        self.peaks: Peaks = {}
        trainer.on_phase = self._enter
        trainer.scaler = torch.amp.GradScaler(enabled=False)  # It reads values, and holds only two.

    def _enter(self, phase: Phase) -> None:
        self._stage += 1
        states = self._trainer.optimizer.state.values()
        tensors = (
            value for state in states for value in state.values() if isinstance(value, Tensor)
        )
        self._optimizer_bytes = StorageMeter(tensors).live_bytes

    def __torch_dispatch__(
        self, func: Operator, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        # Fake operators are slow, and most calls are of these kinds, which allocate nothing.
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        if func in _PRODUCTS_INTO:
            return kwargs["out"]
        if _only_changes_values(func, args):
            return args[0] if returns_something(func) else None

        before, previous, self._previous = self.live_bytes, self._previous, func
        operator: Any = _STAND_INS.get(func) or (func if func is _WRAP else recalled(func))
        try:
            result = super().__torch_dispatch__(operator, types, args, kwargs)
        except DataDependentOutputException:
            if func is not READ_SCALAR:
                raise
            # A step count, or a check that all is well or that nothing is amiss.
            return previous is torch.ops.aten.all.default if args[0].dtype == torch.bool else 1
        grown = self.live_bytes - before
        total = self.live_bytes + self._trainer.device.operator_bytes(func.__name__, args)
        # An operator on a list of parameters returns more at each depth, and is still one place.
        place = (self._stage, func, None if isinstance(result, list) else grown)
        if grown > 0 and total > self.peaks.get(place, (0,))[0]:
            gradients = sum(size for p, size in self._sizes if p.grad is not None)
            self.peaks[place] = (total, self._weight_bytes, gradients, self._optimizer_bytes)
        return result


def _only_changes_values(func: Operator, args: Any) -> bool:
    name = func.overloadpacket.__name__
    if not name.endswith("_") or name.endswith("__") or torch.Tag.inplace_view in func.tags:
        return False
    target = args[0][0] if isinstance(args[0], list) else args[0]
    return getattr(target, "constant", True) is None  # Small known values, such as steps, are kept.


class TracingBackend(CpuBackend):
    """Fake tensors are the CPU's. What is offloaded from them takes no room."""

    def __init__(self) -> None:
        self._buffers: list[tuple[weakref.ref[Tensor], int]] = []

    @property
    def host_bytes(self) -> int:
        return sum(size for buffer, size in self._buffers if buffer() is not None)

    def host_buffer(self, size: int, dtype: torch.dtype) -> Tensor:
        buffer = torch.empty(1, dtype=dtype).expand(size)
        self._buffers.append((weakref.ref(buffer), size * dtype.itemsize))
        return buffer

    def start_copy(self, target: Tensor, source: Tensor) -> None:
        pass
