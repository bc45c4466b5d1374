"""Cross-entropy of a chunk of logits: one pass for the loss, one to write the gradient in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch, next_power_of_two, require_unit_stride


@triton.jit
def _capped(logits: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    logits = logits.to(tl.float32)
    if SOFTCAP != 0:
        logits = SOFTCAP * (2 * tl.sigmoid(logits * (2 / SOFTCAP)) - 1)  # SOFTCAP * tanh
    return logits


# A chunk's targets start anywhere in the batch's, so their alignment varies.
@triton.jit(do_not_specialize_on_alignment=["targets_ptr"])
def _cross_entropy(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    stride: int,
    SOFTCAP: tl.constexpr,
    GRAD_SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * stride
    target = tl.load(targets_ptr + row)
    picked = _capped(tl.load(logits_ptr + target), SOFTCAP)

    top, total = float("-inf"), 0.0
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = _capped(tl.load(logits_ptr + columns, columns < WIDTH, other=0), SOFTCAP)
        logits = tl.where(columns < WIDTH, logits, float("-inf"))
        new_top = tl.maximum(top, tl.max(logits))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(logits - new_top))
        top = new_top
    tl.store(losses_ptr + row, top - picked + tl.log(total))

    if GRAD_SCALE != 0:
        tl.debug_barrier()  # Every thread has read the target's logit before one overwrites it.
        share = 1 / total
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            logits = _capped(tl.load(logits_ptr + columns, columns < WIDTH, other=0), SOFTCAP)
            grad = tl.exp(logits - top) * share - tl.where(columns == target, 1.0, 0.0)
            if SOFTCAP != 0:
                grad *= 1 - (logits / SOFTCAP) * (logits / SOFTCAP)
            tl.store(logits_ptr + columns, grad * GRAD_SCALE, columns < WIDTH)


def cross_entropy_(logits: Tensor, targets: Tensor, softcap: float, grad_scale: float) -> Tensor:
    require_unit_stride(logits)
    n_rows, width = logits.shape
    losses = logits.new_empty(n_rows, dtype=torch.float32)
    launch(
        _cross_entropy,
        (n_rows,),
        *(logits, targets.contiguous(), losses, logits.stride(0)),
        SOFTCAP=float(softcap),
        GRAD_SCALE=float(grad_scale),
        WIDTH=width,
        BLOCK=min(next_power_of_two(width), 8192),
        num_warps=16,
    )
    return losses
