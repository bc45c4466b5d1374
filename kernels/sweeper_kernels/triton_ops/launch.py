"""The one place where kernels are launched."""

from typing import Any

from torch import Tensor

from ..tracing import report_fake_launch


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: object) -> None:
    # A memory trace on fake tensors needs only the launcher's allocations.
    if arguments[0].untyped_storage().device.type != "meta":
        kernel[grid](*arguments, **constants)
    else:
        report_fake_launch(*arguments)


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def ceil_div(n: int, divisor: int) -> int:
    return -(-n // divisor)


def unit_stride(x: Tensor) -> Tensor:
    """`x` with its last dimension contiguous, which is all that the kernels need of an input."""
    return x if x.stride(-1) == 1 else x.contiguous()


def require_unit_stride(*tensors: Tensor) -> None:
    if any(x.stride(-1) != 1 for x in tensors):
        raise ValueError("A tensor that is overwritten must be contiguous in its last dimension.")
