"""Compare a fast part's results with plain PyTorch's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sweeper.devices.device import Device
from sweeper.devices.opening import backend_of

# Relative errors that count as rounding in one operation. fp32 products may run as TF32.
_ROUNDING = {torch.float32: 2e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2}


class Disagreement(Exception):
    """A fast part ran, and gave another result than plain PyTorch."""


def require_close(
    what: str, fast: Sequence[Tensor], plain: Sequence[Tensor], dtype: torch.dtype, slack: float = 1
) -> None:
    """`slack` is for results that have been rounded many times over."""
    for ours, theirs in zip(fast, plain, strict=True):
        exact = theirs.detach().cpu().double()
        error = float((ours.detach().cpu().double() - exact).norm() / exact.norm())
        if not error <= slack * _ROUNDING[dtype]:  # NaN fails too.
            kind = str(dtype).removeprefix("torch.")
            raise Disagreement(f"{what} differs from plain PyTorch by {error:.1%} in {kind}")


def noise(device: Device, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape).to(backend_of(device).torch_device, dtype)


def half_types(device: Device) -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16] if device.native_bf16 else [torch.float16]
