"""Keep checkpointed activations in the host's memory until backward needs them."""

import torch
from torch import Tensor

from sweeper.devices.backend import Backend
from sweeper.models.batch import Batch


class Offloader:
    """Each layer has one host buffer, which every batch reuses and which goes with the trainer.

    As a stack it holds at most one tensor on the device besides the one in use. A device tensor is
    released only once the device has waited for its copy, so the peak does not depend on timing.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._buffers: dict[int, Tensor] = {}
        self._stack: list[Tensor] = []
        self._on_device: Tensor | None = None  # the top of the stack, on its way out or in

    def begin_batch(self) -> None:
        self._stack, self._on_device = [], None

    def push(self, x: Tensor) -> None:
        self._backend.finish_copies()
        self._backend.start_copy(self._reserve(x), x.detach())
        self._on_device = x.detach()

    def pop(self) -> Tensor:
        self._backend.finish_copies()
        x, self._on_device = self._on_device, None
        assert x is not None
        self._stack.pop()
        if self._stack:
            self._on_device = torch.empty_like(x)
            self._backend.start_copy(self._on_device, self._stack[-1])
        return x

    def saving(self) -> torch.autograd.graph.saved_tensors_hooks:
        """Within this, autograd saves to the host. It may ask for the tensors in any order."""

        def pack(x: Tensor) -> tuple[Tensor, torch.device]:
            return (self._copy(self._reserve(x), x) if x.numel() else x), x.device

        def unpack(saved: tuple[Tensor, torch.device]) -> Tensor:
            host, device = saved
            return self._copy(torch.empty(host.shape, dtype=host.dtype, device=device), host)

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    def _copy(self, target: Tensor, source: Tensor) -> Tensor:
        self._backend.start_copy(target, source)
        self._backend.finish_copies()
        return target

    def _reserve(self, x: Tensor) -> Tensor:
        """The next place on the stack, in the shape of `x`."""
        place = len(self._stack)
        buffer = self._buffers.get(place)
        if buffer is None or len(buffer) < x.numel() or buffer.dtype != x.dtype:
            buffer = self._buffers[place] = self._backend.host_buffer(x.numel(), x.dtype)
        self._stack.append(buffer[: x.numel()].view(x.shape))
        return self._stack[-1]


class Offloaders:
    """A held prefix has its own, since its activations outlast the batches that follow it."""

    def __init__(self, backend: Backend) -> None:
        self._for_prefix = Offloader(backend)
        self._for_batch = Offloader(backend)
        self.current = self._for_batch

    def begin(self, batch: Batch) -> Offloader:
        self.current = self._for_prefix if batch.is_prefix else self._for_batch
        self.current.begin_batch()
        return self.current
