"""What the trainer does to a device."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from sweeper.core.outcomes import OutOfMemory, Phase
from sweeper.devices.device import Device


class Meter(Protocol):
    """Once its block has ended, it holds the most tensor memory that was alive within it."""

    peak_bytes: int


class Backend(Protocol):
    """What training code may ask of the device that it runs on."""

    torch_device: str

    def open(self) -> Device:
        """Set this process up for the device, and describe it."""

    def slot(self) -> int:
        """Which of the machine's devices this process uses."""

    def use_proven_parts(self, device: Device) -> None:
        """Set torch up so that it takes none of the parts that are switched off."""

    def synchronize(self) -> None:
        """Wait until the device has done all that it was given."""

    def random_state(self) -> Tensor: ...

    def set_random_state(self, state: Tensor) -> None: ...

    def limit_memory(self, limit_bytes: int) -> None:
        """From now on, fail beyond this. A device with no allocator leaves it to `meter`."""

    def meter(
        self, resident: Iterable[Tensor], limit_bytes: float
    ) -> AbstractContextManager[Meter]:
        """Measure a block's peak. `resident` are the tensors that exist before it."""

    def held_bytes(self) -> int:
        """The tensor memory that the next `meter` would count, though it is not `resident`."""

    def reserved_bytes(self) -> int | None:
        """The most that the allocator has reserved since the last `meter` began."""

    def release(self) -> None:
        """Hand back whatever is cached and unused."""

    def diagnose(self, message: str, phase: Phase, limit_bytes: int) -> OutOfMemory | None:
        """Why memory ran out, if the message is from this device's allocator."""

    def pin(self, tensor: Tensor) -> Tensor:
        """The host's tensor, where the device can fetch it without the host waiting."""

    def host_buffer(self, size: int, dtype: torch.dtype) -> Tensor:
        """A flat tensor to offload into. Its memory is handed back with it."""

    def start_copy(self, target: Tensor, source: Tensor) -> None:
        """Copy once the work given so far is done, and beside the work given next."""

    def finish_copies(self) -> None:
        """Make the work given next wait for every copy that was started."""
