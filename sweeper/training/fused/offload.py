"""A stack of activations in the host's pinned memory, copied while the GPU computes."""

import torch
from torch import Tensor


class Offloader:
    """Holds at most one tensor on the GPU besides the one in use.

    Every GPU tensor belongs to the main stream and is released only once that stream has waited
    for its copy, so the allocator needs no `record_stream` and the peak does not depend on timing.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._stack: list[Tensor] = []
        self._on_device: Tensor | None = None  # the top of the stack, on its way out or in

    def push(self, x: Tensor) -> None:
        self._finish_copy()
        host = torch.empty(x.shape, dtype=x.dtype, pin_memory=True)
        self._start_copy(host, x.detach())
        self._stack.append(host)
        self._on_device = x.detach()

    def pop(self) -> Tensor:
        self._finish_copy()
        x, self._on_device = self._on_device, None
        assert x is not None
        self._stack.pop()
        if self._stack:
            self._on_device = torch.empty_like(x)
            self._start_copy(self._on_device, self._stack[-1])
        return x

    def _start_copy(self, target: Tensor, source: Tensor) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)

    def _finish_copy(self) -> None:
        torch.cuda.current_stream().wait_stream(self._stream)
