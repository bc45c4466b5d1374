"""Rotary position embedding of queries and keys, in place and in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import launch, next_power_of_two, require_unit_stride, unit_stride


@triton.jit
def _rotate(
    token_ptr: tl.tensor,
    head_stride: int,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)[None, :]
    for start in tl.static_range(0, HEADS, HEAD_BLOCK):
        heads = start + tl.arange(0, HEAD_BLOCK)[:, None]
        mask = (heads < HEADS) & (columns < PAIRS)
        first_ptr = token_ptr + heads.to(tl.int64) * head_stride + columns
        first = tl.load(first_ptr, mask).to(tl.float32)
        second = tl.load(first_ptr + PAIRS, mask).to(tl.float32)
        tl.store(first_ptr, first * cos - second * sin, mask)
        tl.store(first_ptr + PAIRS, second * cos + first * sin, mask)


@triton.jit
def _rope(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    q_stride: int,
    q_head_stride: int,
    k_stride: int,
    k_head_stride: int,
    cos_stride: int,
    sin_stride: int,
    SIGN: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    cos = tl.load(cos_ptr + token * cos_stride + columns, columns < PAIRS).to(tl.float32)
    sin = tl.load(sin_ptr + token * sin_stride + columns, columns < PAIRS).to(tl.float32) * SIGN
    _rotate(q_ptr + token * q_stride, q_head_stride, cos, sin, Q_HEADS, PAIRS, HEAD_BLOCK, BLOCK)
    _rotate(k_ptr + token * k_stride, k_head_stride, cos, sin, K_HEADS, PAIRS, HEAD_BLOCK, BLOCK)


def rope_(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, backward: bool = False) -> None:
    require_unit_stride(q, k)
    cos, sin = unit_stride(cos), unit_stride(sin)
    block = next_power_of_two(cos.shape[1])
    launch(
        _rope,
        (q.shape[0],),
        *(q, k, cos, sin, *q.stride()[:2], *k.stride()[:2], cos.stride(0), sin.stride(0)),
        SIGN=-1.0 if backward else 1.0,
        Q_HEADS=q.shape[1],
        K_HEADS=k.shape[1],
        PAIRS=cos.shape[1],
        HEAD_BLOCK=min(next_power_of_two(q.shape[1]), max(1, 1024 // block)),
        BLOCK=block,
        num_warps=4,
    )
