"""Dequantize a bitsandbytes NF4 weight in one launch, its quantized scales included.

A byte holds two codes, the first in its high half. Each block of values shares a scale, which is
itself a byte: an index into a table, times its group's scale, plus one offset for the whole weight.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import ceil_div, launch

_BLOCKS_PER_PROGRAM = 32


@triton.jit
def _dequantize(
    packed_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scale_codes_ptr: tl.tensor,
    scale_values_ptr: tl.tensor,
    group_scales_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: int,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCKS: tl.constexpr,
    WHOLE_BLOCKS: tl.constexpr,
) -> None:
    # The scales are loaded in one dimension. As a column, Triton 3.8 loads each of them 8 times.
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    inside = blocks * BLOCK < size
    codes = tl.load(scale_codes_ptr + blocks, inside, other=0).to(tl.int32)
    scales = tl.load(scale_values_ptr + codes) * tl.load(group_scales_ptr + blocks // GROUP, inside)
    scales += tl.load(offset_ptr)

    blocks = blocks[:, None]
    inside = inside[:, None]
    scales = scales[:, None]
    pairs = blocks * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    # A mask that may end at any byte makes every load a single byte wide.
    stored = inside if WHOLE_BLOCKS else pairs < (size + 1) // 2
    packed = tl.load(packed_ptr + pairs, stored, other=0).to(tl.int32)
    first = (tl.load(values_ptr + (packed >> 4)) * scales).to(out_ptr.dtype.element_ty)
    second = (tl.load(values_ptr + (packed & 15)) * scales).to(out_ptr.dtype.element_ty)
    places = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out_ptr + places, tl.interleave(first, second), places < size)


def dequantize_nf4(packed: Tensor, state: Any, dtype: torch.dtype) -> Tensor:
    out = state.code.new_empty(state.shape, dtype=dtype)
    nested, size = state.state2, out.numel()
    launch(
        _dequantize,
        (ceil_div(size, state.blocksize * _BLOCKS_PER_PROGRAM),),
        *(packed, state.code, state.absmax, nested.code, nested.absmax, state.offset, out, size),
        BLOCK=state.blocksize,
        GROUP=nested.blocksize,
        BLOCKS=_BLOCKS_PER_PROGRAM,
        WHOLE_BLOCKS=size % state.blocksize == 0,
        num_warps=4,
    )
    return out
