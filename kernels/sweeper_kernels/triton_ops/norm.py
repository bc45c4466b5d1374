"""RMSNorm with the residual add fused in. Backward recomputes the statistics, so none is saved."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import ceil_div, launch, next_power_of_two, require_unit_stride, unit_stride

# The weight's gradient is summed in this many partial rows: enough programs to fill a large GPU.
_PARTIAL_SUMS = 256


@triton.jit(do_not_specialize=["n_rows"])
def _forward(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    total_ptr: tl.tensor,
    x_stride: int,
    n_rows: int,
    eps: float,
    OFFSET: tl.constexpr,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    mask = (rows < n_rows) & (columns < WIDTH)
    dense = rows * WIDTH + columns
    x = tl.load(x_ptr + rows * x_stride + columns, mask, other=0).to(tl.float32)
    if ADD:
        x += tl.load(residual_ptr + dense, mask, other=0).to(tl.float32)
        # Normalise the sum as it is stored, since that is what backward will see.
        total = x.to(total_ptr.dtype.element_ty)
        tl.store(total_ptr + dense, total, mask)
        x = total.to(tl.float32)
    gain = tl.load(weight_ptr + columns, columns < WIDTH, other=0).to(tl.float32) + OFFSET
    inverse = tl.rsqrt(tl.sum(x * x, axis=1) / WIDTH + eps)[:, None]
    tl.store(out_ptr + dense, x * inverse * gain, mask)


@triton.jit(do_not_specialize=["n_rows"])
def _backward(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    residual_grad_ptr: tl.tensor,
    x_grad_ptr: tl.tensor,
    weight_grad_ptr: tl.tensor,
    grad_stride: int,
    x_stride: int,
    n_rows: int,
    eps: float,
    OFFSET: tl.constexpr,
    ADD: tl.constexpr,
    TRAINED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight_ptr + columns, columns < WIDTH, other=0).to(tl.float32) + OFFSET
    weight_grad = tl.zeros((ROWS, BLOCK), tl.float32)
    first = tl.program_id(0).to(tl.int64) * ROWS
    while first < n_rows:
        rows = first + tl.arange(0, ROWS)[:, None]
        mask = (rows < n_rows) & (columns < WIDTH)
        dense = rows * WIDTH + columns
        x = tl.load(x_ptr + rows * x_stride + columns, mask, other=0).to(tl.float32)
        grad = tl.load(grad_ptr + rows * grad_stride + columns, mask, other=0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(x * x, axis=1) / WIDTH + eps)[:, None]
        x *= inverse
        if TRAINED:
            weight_grad += grad * x
        grad *= gain
        x_grad = (grad - x * (tl.sum(grad * x, axis=1) / WIDTH)[:, None]) * inverse
        if ADD:
            x_grad += tl.load(residual_grad_ptr + dense, mask, other=0).to(tl.float32)
        tl.store(x_grad_ptr + dense, x_grad, mask)
        tl.store(grad_ptr + rows * grad_stride + columns, x * gain, mask)
        first += tl.num_programs(0) * ROWS
    if TRAINED:
        partial = weight_grad_ptr + tl.program_id(0) * WIDTH + columns
        tl.store(partial, tl.sum(weight_grad, axis=0)[None, :], columns < WIDTH)


def _tile(width: int) -> dict[str, int]:
    """Narrow rows, such as one head's, are taken several to a program."""
    block = next_power_of_two(width)
    rows = max(1, 2048 // block)
    return {"WIDTH": width, "ROWS": rows, "BLOCK": block, "num_warps": min(16, rows * block // 512)}


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    dtype: torch.dtype,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    x = unit_stride(x)
    n_rows, width = x.shape
    out = x.new_empty(x.shape, dtype=dtype)
    total = x if residual is None else residual.new_empty(x.shape)
    added = x if residual is None else residual.contiguous()
    tile = _tile(width)
    launch(
        _forward,
        (ceil_div(n_rows, tile["ROWS"]),),
        *(x, added, weight, out, total, x.stride(0), n_rows, eps),
        OFFSET=offset,
        ADD=residual is not None,
        **tile,
    )
    return out, total


def rms_norm_backward_(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    residual_grad: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    require_unit_stride(grad)
    x = unit_stride(x)
    n_rows, width = x.shape
    tile = _tile(width)
    programs = ceil_div(n_rows, tile["ROWS"])
    x_grad = partial = x.new_empty(x.shape)
    if weight.requires_grad:
        programs = min(programs, _PARTIAL_SUMS)
        partial = x.new_empty(programs, width, dtype=torch.float32)
    added = x if residual_grad is None else residual_grad.contiguous()
    launch(
        _backward,
        (programs,),
        *(grad, x, weight, added, x_grad, partial, grad.stride(0), x.stride(0), n_rows, eps),
        OFFSET=offset,
        ADD=residual_grad is not None,
        TRAINED=weight.requires_grad,
        **tile,
    )
    return x_grad, partial.sum(0).to(weight.dtype) if weight.requires_grad else None
