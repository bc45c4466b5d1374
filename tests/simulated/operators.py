"""CPU stand-ins for the operators that only CUDA has. Each asserts what the real kernel demands.

torch's own schemas and derivative formulas still run around them.
"""

from itertools import pairwise

import torch

aten = torch.ops.aten
HALVES = (torch.float16, torch.bfloat16)
_library = torch.library.Library("aten", "IMPL")


def check(func, args, results, capability):
    """What a card demands of the operators that a CPU has too."""
    if func.overloadpacket in (aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm_):
        assert capability >= 8 or results[0].dtype != torch.bfloat16, "bf16 needs Ampere"
    if func is aten._scaled_dot_product_flash_attention_for_cpu.default:
        q, k = args[:2]
        flash = capability >= 8 and q.dtype in HALVES and q.shape[-1] <= 256
        efficient = q.shape[1] == k.shape[1] and q.shape[-1] * q.itemsize % 16 == 0
        trained = q.requires_grad  # Only then are the scores kept for every layer.
        assert flash or efficient or not trained, "a GPU would fall back to quadratic attention"


def register(capability):
    def flash_forward(q, k, v, offsets, key_offsets, longest, longest_key, *flags, **rule):
        assert capability >= 8, "flash attention needs Ampere"
        assert q.dtype in HALVES and q.ndim == 3 and q.shape[-1] <= 256
        assert q.shape[1] % k.shape[1] == 0
        assert flags == (0.0, True, False) and rule.get("window_size_right", 0) == 0
        _check_rows(q, k, v, offsets, key_offsets, longest, longest_key)
        out = _attend(q, k, v, offsets, key_offsets, rule["scale"], rule.get("window_size_left"))
        sums = q.new_zeros(q.shape[1], q.shape[0], dtype=torch.float32)
        return out, sums, *(q.new_empty(size, dtype=torch.int64) for size in (2, (), 0))

    def flash_backward(grad, q, k, v, out, sums, offsets, key_offsets, *_, **rule):
        return _gradients(
            grad, q, k, v, offsets, key_offsets, rule["scale"], rule.get("window_size_left")
        )

    def efficient_forward(q, k, v, bias, offsets, key_offsets, longest, longest_key, *flags, scale):
        dropout, mask_type, *with_sums = flags
        assert q.dtype in (torch.float32, *HALVES[: 1 + (capability >= 8)])
        assert q.ndim == 4 and len(q) == 1, "examples of different lengths must be one batch"
        assert q.shape[2] == k.shape[2], "this kernel has no grouped heads"
        assert (bias, dropout) == (None, 0.0)
        # Type 1 aligns the mask at the top left, which is right only for as many queries as keys.
        assert mask_type == 2 or (mask_type == 1 and offsets.equal(key_offsets))
        _check_rows(q[0], k[0], v[0], offsets, key_offsets, longest, longest_key)
        length = -(-longest // 32) * 32 if any(with_sums) else 0
        sums = q.new_zeros(len(offsets) - 1, q.shape[2], length, dtype=torch.float32)
        out, seed = (
            _attend(q[0], k[0], v[0], offsets, key_offsets, scale, None),
            torch.empty((), dtype=int),
        )
        return out[None], sums, seed, seed.clone(), longest, longest_key

    def efficient_backward(
        grad, q, k, v, bias, out, offsets, key_offsets, _, __, sums, *rest, scale
    ):
        assert sums.numel(), "forward was told that there would be no backward"
        grads = _gradients(grad[0], q[0], k[0], v[0], offsets, key_offsets, scale, None)
        return *(it[None] for it in grads), None

    for name, kernel in {
        "_flash_attention_forward": flash_forward,
        "_flash_attention_backward": flash_backward,
        "_efficient_attention_forward": efficient_forward,
        "_efficient_attention_backward": efficient_backward,
        "addmm.dtype_out": _widening_product,
        "baddbmm.dtype_out": _widening_product,
    }.items():
        _library.impl(name, kernel, "CPU")


def _widening_product(start, left, right, out_dtype, *, beta=1, alpha=1, out):
    assert left.dtype == right.dtype in HALVES
    assert start.dtype == out.dtype == out_dtype == torch.float32
    assert left.ndim == right.ndim == out.ndim
    product = left.float() @ right.float() * alpha
    assert product.shape == out.shape
    return out.copy_(product + start * beta if beta else product)


def _check_rows(q, k, v, offsets, key_offsets, longest, longest_key):
    assert q.dtype == k.dtype == v.dtype and k.shape[:2] == v.shape[:2]
    assert q.shape[-1] % 8 == 0, "a head's width must be a multiple of 8"
    for x in (q, k, v):
        assert x.stride(-1) == 1
        steps = [stride * x.itemsize for stride in (x.storage_offset(), *x.stride()[:-1])]
        assert all(step % 16 == 0 for step in steps), "the kernels load 16 bytes at a time"
    for each, most, x in ((offsets, longest, q), (key_offsets, longest_key, k)):
        assert each.dtype == torch.int32 and each.is_contiguous()
        assert each[0] == 0 and each[-1] == len(x) and each.diff().max() <= most


def _examples(q, k, v, offsets, key_offsets, scale, left):
    """For each example: its rows, its `(heads, tokens, width)` inputs and its attention weights."""
    for own, keys in zip(pairwise(offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
        rows = slice(*own), slice(*keys), slice(*keys)
        a, b, c = (
            x[part].float().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1)
            for x, part in zip((q, k, v), rows, strict=True)
        )
        positions = torch.arange(b.shape[1])
        distance = positions[-a.shape[1] :, None] - positions  # aligned at the bottom right
        hidden = (distance < 0) | (distance > (len(k) if left is None else left))
        yield rows, a, b, c, (a @ b.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1)


def _attend(q, k, v, offsets, key_offsets, scale, left):
    out = q.new_empty(*q.shape[:2], v.shape[2])
    for (rows, *_), _, _, values, weights in _examples(q, k, v, offsets, key_offsets, scale, left):
        out[rows] = (weights @ values).transpose(0, 1)
    return out


def _gradients(grad, q, k, v, offsets, key_offsets, scale, left):
    grads = [x.new_empty(x.shape) for x in (q, k, v)]
    for rows, queries, keys, values, weights in _examples(
        q, k, v, offsets, key_offsets, scale, left
    ):
        out_grad = grad[rows[0]].float().transpose(0, 1)
        pull = out_grad @ values.mT
        scores = weights * (pull - (weights * pull).sum(-1, keepdim=True)) * scale
        parts = scores @ keys, scores.mT @ queries, weights.mT @ out_grad
        for whole, own, part in zip(grads, rows, parts, strict=True):
            whole[own] = part.unflatten(0, (whole.shape[1], -1)).sum(1).transpose(0, 1)
    return tuple(grads)
