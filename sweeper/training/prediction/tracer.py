"""The memory meter for fake tensors. It keeps the peak of each kind of operation apart.

The overall peak is not linear in a model's depth, since it can move from one place in the step to
another. The peak at each place is, so each can be extrapolated from two shallow models.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException

from sweeper.training.fused.offload import Offloader
from sweeper.training.meter import StorageMeter, resident_tensors
from sweeper.training.trainer import Trainer
from sweeper.trial import Phase

# By place in the step: the bytes of everything, of the weights, the gradients and the optimizer.
Peaks = dict[object, tuple[int, int, int, int]]


class Tracer(StorageMeter):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(resident_tensors(trainer.model))
        self._weight_bytes = self.live_bytes
        self.count(trainer.loss.working_tensors)
        self._trainer, self._on_gpu = trainer, trainer.device.type == "cuda"
        self._sizes = [(p, p.nbytes) for p in trainer.parameters]
        self._stage, self._optimizer_bytes = 0, 0
        self._previous: object = None
        self.peaks: Peaks = {}
        trainer.on_phase = self._enter
        trainer.scaler = torch.amp.GradScaler(enabled=False)  # It reads values, and holds only two.
        trainer.loss.offloading = _parked if trainer.config.kernels == "none" else _FakeOffloader

    def _enter(self, phase: Phase) -> None:
        self._stage += 1
        states = self._trainer.optimizer.state.values()
        tensors = (it for state in states for it in state.values() if isinstance(it, Tensor))
        self._optimizer_bytes = StorageMeter(tensors).live_bytes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Fake operators are slow, and most calls are of these two kinds, which allocate nothing.
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        if _only_changes_values(func, args):
            return args[0] if func._schema.returns else None

        before, previous, self._previous = self.live_bytes, self._previous, func
        try:
            result = super().__torch_dispatch__(func, types, args, kwargs)
        except DataDependentOutputException:
            if func is not torch.ops.aten._local_scalar_dense.default:
                raise
            # A step count, or a check that all is well or that nothing is amiss.
            return previous is torch.ops.aten.all.default if args[0].dtype == torch.bool else 1
        grown = self.live_bytes - before
        total = self.live_bytes + (_gpu_workspace(func.__name__, args) if self._on_gpu else 0)
        # An operator on a list of parameters returns more at each depth, and is still one place.
        place = (self._stage, func, None if isinstance(result, list) else grown)
        if grown > 0 and total > self.peaks.get(place, (0,))[0]:
            gradients = sum(size for p, size in self._sizes if p.grad is not None)
            self.peaks[place] = (total, self._weight_bytes, gradients, self._optimizer_bytes)
        return result


def _only_changes_values(func: Any, args: Any) -> bool:
    name = func.overloadpacket.__name__
    if not name.endswith("_") or name.endswith("__") or torch.Tag.inplace_view in func.tags:
        return False
    target = args[0][0] if isinstance(args[0], list) else args[0]
    return getattr(target, "constant", True) is None  # Small known values, such as steps, are kept.


def _gpu_workspace(operator: str, args: Any) -> int:
    """What a GPU's operator allocates for itself while it runs, which no trace can see."""
    if "attention" in operator and "backward" in operator:
        q, k = args[1], args[2]
        # The queries' gradient in fp32, and a gradient of keys and values for every query head.
        return q.numel() * 4 + (2 * q.nbytes if k.numel() < q.numel() else 0)
    if operator.startswith("int8_scaled_mm"):
        return args[0].shape[0] * args[1].shape[0] * 4  # the product in int32
    if operator.startswith("gemm_4bit"):
        return args[1].numel() * 2 * args[0].itemsize  # the dequantized weight
    return 0


class _FakeOffloader(Offloader):
    """As on a GPU, one tensor of the stack is on the device."""

    def __init__(self) -> None:
        self._count, self._on_device = 0, None

    def push(self, x: Tensor) -> None:
        self._count, self._on_device = self._count + 1, x.detach()

    def pop(self) -> Tensor:
        x, self._count = self._on_device, self._count - 1
        assert x is not None
        self._on_device = torch.empty_like(x) if self._count else None
        return x


@contextmanager
def _parked() -> Iterator[None]:
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: (x.shape, x.dtype), lambda kept: torch.empty(kept[0], dtype=kept[1])
    ):
        yield
