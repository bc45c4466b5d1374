"""16-bit attention on a CPU, whose own kernel compiles for each length, for longer than it runs.

So the fp32 kernel computes it, and only the 16-bit tensors are kept for backward.
"""

from typing import Any

import torch
from torch import Tensor

from sweeper.core.internals import CPU_ATTENTION, CPU_ATTENTION_BACKWARD


class WidenedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
    ) -> Tensor:
        wide = q.float(), k.float(), v.float()
        out, logsumexp = CPU_ATTENTION(*wide, 0.0, mask is None, attn_mask=mask, scale=scale)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, logsumexp, mask)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *narrow, logsumexp, mask = ctx.saved_tensors
        wide = (x.float() for x in (grad, *narrow))
        settings = {"attn_mask": mask, "scale": ctx.scale}
        grads = CPU_ATTENTION_BACKWARD(*wide, logsumexp, 0.0, mask is None, **settings)
        return *(each.to(grad.dtype) for each in grads), None, None
