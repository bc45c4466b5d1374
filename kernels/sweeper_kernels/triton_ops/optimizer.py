"""Optimizer steps on bf16 weights, with stochastic rounding, each in one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor

from ..adamw import AdamWStep
from .launch import ceil_div, launch

_BLOCK = 1024
_PHILOX_ROUNDS = tl.constexpr(7)  # The fewest that pass BigCrush (Salmon et al., 2011).


@triton.jit
def _store(ptr: tl.tensor, x: tl.tensor, noise: tl.tensor, mask: tl.tensor) -> None:
    """bf16 is the high half of fp32, so noise in the low half carries with the right chance."""
    if ptr.dtype.element_ty == tl.bfloat16:  # Some bf16 models keep a few weights in fp32.
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + (noise & 0xFFFF), bits)  # A carry would turn NaN into zero.
        tl.store(ptr, (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True), mask)
    else:
        tl.store(ptr, x, mask)


@triton.jit(do_not_specialize=["seed"])
def _adamw(
    weight_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    square_ptr: tl.tensor,
    size: int,
    mean_share: float,
    square_share: float,
    step_size: float,
    eps: float,
    decay: float,
    seed: int,
    BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = places < size
    weight = tl.load(weight_ptr + places, mask, other=0).to(tl.float32)
    grad = tl.load(grad_ptr + places, mask, other=0).to(tl.float32)
    mean = tl.load(mean_ptr + places, mask, other=0).to(tl.float32)
    square = tl.load(square_ptr + places, mask, other=0).to(tl.float32)
    mean += (grad - mean) * mean_share
    square += (grad * grad - square) * square_share
    weight -= weight * decay + step_size * mean / (tl.sqrt(square) + eps)
    first, second, third, _ = tl.randint4x(seed, places, _PHILOX_ROUNDS)
    _store(weight_ptr + places, weight, first, mask)
    _store(mean_ptr + places, mean, second, mask)
    _store(square_ptr + places, square, third, mask)


@triton.jit(do_not_specialize=["seed"])
def _add_update(
    weight_ptr: tl.tensor,
    update_ptr: tl.tensor,
    size: int,
    decay: float,
    seed: int,
    BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = places < size
    weight = tl.load(weight_ptr + places, mask, other=0).to(tl.float32)
    weight += tl.load(update_ptr + places, mask, other=0).to(tl.float32) - weight * decay
    _store(weight_ptr + places, weight, tl.randint(seed, places, _PHILOX_ROUNDS), mask)


def adamw_(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: AdamWStep, seed: int
) -> None:
    launch(
        _adamw,
        (ceil_div(weight.numel(), _BLOCK),),
        *(weight.view(-1), grad.reshape(-1), mean.view(-1), square.view(-1), weight.numel()),
        *(step.mean_share, step.square_share, step.size, step.eps, step.decay, seed),
        BLOCK=_BLOCK,
        num_warps=4,
    )


def add_update_(weight: Tensor, update: Tensor, decay: float, seed: int) -> None:
    launch(
        _add_update,
        (ceil_div(weight.numel(), _BLOCK),),
        *(weight.view(-1), update.reshape(-1), weight.numel(), float(decay), seed),
        BLOCK=_BLOCK,
        num_warps=4,
    )
