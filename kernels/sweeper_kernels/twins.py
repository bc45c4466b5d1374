"""The PyTorch twin of each Triton operation: the CPU's path, and `kernels: torch` on a GPU.

They work in place wherever they can, since on a CPU each temporary costs a pass over memory.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
    return squares.div_(x.shape[-1]).add_(eps).rsqrt_()


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    dtype: torch.dtype,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The rows of `x + residual`, normalised and times `offset + weight`; and that sum itself."""
    total = x if residual is None else residual + x
    wide = _wide(total)
    return (wide * _inverse_rms(wide, eps)).mul_(_wide(weight) + offset).to(dtype), total


def rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    residual_grad: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gradient of `x` plus `residual_grad`, and that of the weight if it is trained."""
    wide = _wide(x)
    inverse = _inverse_rms(wide, eps)
    products = wide * grad
    gain = _wide(weight) + offset
    weight_grad = None
    if weight.requires_grad:
        weight_grad = (products * inverse).sum(0).to(weight.dtype)
    pull = products.mul_(gain).mean(-1, keepdim=True).mul_(inverse.square())
    x_grad = torch.mul(grad, gain, out=products).addcmul_(wide, pull, value=-1).mul_(inverse)
    if residual_grad is not None:
        x_grad.add_(residual_grad)
    return x_grad.to(x.dtype), weight_grad


def rope_(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, backward: bool = False) -> None:
    """Rotate `(tokens, heads, width)` queries and keys by `(tokens, pairs)` angles.

    Element `i` is paired with `i + pairs`, and any beyond `2 * pairs` is left alone. A rotation's
    gradient is the opposite rotation.
    """
    pairs, sign = cos.shape[-1], -1 if backward else 1
    cos, sin = cos[:, None], sin[:, None]
    for x in (q, k):
        first, second = x[..., :pairs], x[..., pairs : 2 * pairs]
        rotated = (first * cos).addcmul_(second, sin, value=-sign)
        second.copy_((second * cos).addcmul_(first, sin, value=sign))
        first.copy_(rotated)


def _activate(gate: Tensor, gelu: bool) -> Tensor:
    return F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)


def glu(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    """SwiGLU, or GeGLU with the tanh approximation."""
    return _activate(gate, gelu).mul_(up)


def glu_backward_(grad: Tensor, gate: Tensor, up: Tensor, gelu: bool) -> None:
    """Turn `gate` and `up` into their gradients, and `grad` into the forward pass's result."""
    # Blocks of about 1 MiB keep the temporaries small and in the CPU's cache.
    rows = max(1, 2**18 // gate.shape[1] if gate.is_cpu else gate.shape[0] // 4)
    for grad_, gate_, up_ in zip(grad.split(rows), gate.split(rows), up.split(rows), strict=True):
        active, active_grad = _activate(gate_, gelu), grad_ * up_
        if gelu:
            torch.ops.aten.gelu_backward(active_grad, gate_, approximate="tanh", grad_input=gate_)
        else:
            torch.ops.aten.silu_backward(active_grad, gate_, grad_input=gate_)
        up_grad = torch.mul(grad_, active, out=active_grad)
        torch.mul(active, up_, out=grad_)
        up_.copy_(up_grad)


def cross_entropy_(logits: Tensor, targets: Tensor, softcap: float, with_grad: bool) -> Tensor:
    """Each row's loss. `logits` is used up: with `with_grad` it becomes its own gradient."""
    wide = _wide(logits)
    if softcap:
        wide.div_(softcap).tanh_()
        slope = wide.square().neg_().add_(1) if with_grad else None
        wide.mul_(softcap)
    picked = wide.sub_(wide.amax(-1, keepdim=True)).gather(1, targets[:, None])
    total = wide.exp_().sum(-1, keepdim=True)
    if with_grad:
        wide.div_(total).scatter_add_(1, targets[:, None], torch.full_like(total, -1))
        if softcap and slope is not None:
            wide.mul_(slope)
        if wide is not logits:
            logits.copy_(wide)
    return (total.log() - picked).squeeze(1)


def dequantize_nf4(packed: Tensor, state: Any, dtype: torch.dtype) -> Tensor:
    """The weight that bitsandbytes stored as `packed` and its `QuantState`."""
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(packed, state).to(dtype)
