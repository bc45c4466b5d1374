"""SwiGLU and GeGLU.

Both activations are `x * sigmoid(u(x))`: SiLU has `u = x`, and the tanh form of GELU has
`u = 2 * sqrt(2 / pi) * (x + 0.044715 * x**3)`.
"""

import triton
import triton.language as tl
from torch import Tensor

from .launch import ceil_div, launch, require_unit_stride, unit_stride

_BLOCK = 2048
_LINEAR = tl.constexpr(1.5957691216057308)
_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def _activate(gate: tl.tensor, GELU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its slope, in a form that neither overflows nor cancels."""
    u, u_slope = gate, 1.0
    if GELU:
        u = gate * (_LINEAR + _CUBIC * gate * gate)
        u_slope = _LINEAR + 3 * _CUBIC * gate * gate
    small = tl.exp(-tl.abs(u))
    large = 1 / (1 + small)
    sigmoid = tl.where(u >= 0, large, small * large)
    return gate * sigmoid, sigmoid + gate * small * large * large * u_slope


@triton.jit
def _forward(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    gate_stride: int,
    up_stride: int,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gate = tl.load(gate_ptr + row * gate_stride + columns, mask, other=0).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + columns, mask, other=0).to(tl.float32)
    active, _ = _activate(gate, GELU)
    tl.store(out_ptr + row * WIDTH + columns, active * up, mask)


@triton.jit
def _backward(
    grad_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    grad_stride: int,
    gate_stride: int,
    up_stride: int,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    grad_ptr += row * grad_stride + columns
    gate_ptr += row * gate_stride + columns
    up_ptr += row * up_stride + columns
    grad = tl.load(grad_ptr, mask, other=0).to(tl.float32)
    gate = tl.load(gate_ptr, mask, other=0).to(tl.float32)
    up = tl.load(up_ptr, mask, other=0).to(tl.float32)
    active, slope = _activate(gate, GELU)
    tl.store(gate_ptr, grad * up * slope, mask)
    tl.store(up_ptr, grad * active, mask)
    tl.store(grad_ptr, active * up, mask)


def glu(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    gate, up = unit_stride(gate), unit_stride(up)
    n_rows, width = gate.shape
    out = gate.new_empty(gate.shape)
    launch(
        _forward,
        (n_rows, ceil_div(width, _BLOCK)),
        *(gate, up, out, gate.stride(0), up.stride(0)),
        GELU=gelu,
        WIDTH=width,
        BLOCK=_BLOCK,
        num_warps=4,
    )
    return out


def glu_backward_(grad: Tensor, gate: Tensor, up: Tensor, gelu: bool) -> None:
    require_unit_stride(grad, gate, up)
    n_rows, width = gate.shape
    launch(
        _backward,
        (n_rows, ceil_div(width, _BLOCK)),
        *(grad, gate, up, grad.stride(0), gate.stride(0), up.stride(0)),
        GELU=gelu,
        WIDTH=width,
        BLOCK=_BLOCK,
        num_warps=8,
    )
