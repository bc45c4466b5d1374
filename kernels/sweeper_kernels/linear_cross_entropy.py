"""The output layer and its loss in one step, a chunk of tokens at a time.

Each chunk's logits turn into their own gradient and are multiplied back at once, so the forward
pass yields the gradients too and no logits outlive their chunk.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor


def linear_cross_entropy(
    ops: ModuleType,
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    softcap: float,
    chunk: int,
    hits: Tensor | None = None,
) -> Tensor:
    """The summed cross-entropy of `hidden @ weight.T`, over `chunk` rows at a time.

    The number of rows whose largest logit is the target's is added to `hits`.
    """
    settings = softcap, chunk, torch.is_grad_enabled()
    return _LinearCrossEntropy.apply(hidden, weight, ops, targets, *settings, hits)


def _logits(hidden: Tensor, matrix: Tensor) -> Tensor:
    if hidden.is_cpu and hidden.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # On so wide a product oneDNN is nearly twice as fast as the default, MKL.
        return torch.ops.mkldnn._linear_pointwise(hidden, matrix, None, "none", [], "")
    return hidden @ matrix.T


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        ops: ModuleType,
        targets: Tensor,
        softcap: float,
        chunk: int,
        with_grad: bool,
        hits: Tensor | None,
    ) -> Tensor:
        hidden_grad = torch.empty_like(hidden) if with_grad else None
        weight_grad = torch.zeros_like(weight) if with_grad and weight.requires_grad else None
        matrix = weight.to(hidden.dtype)
        losses = []
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            part = hidden[rows]
            logits = _logits(part, matrix)
            if hits is not None:
                hits += (logits.argmax(1) == targets[rows]).sum()
            losses.append(ops.cross_entropy_(logits, targets[rows], softcap, with_grad))
            if hidden_grad is not None:
                torch.mm(logits, matrix, out=hidden_grad[rows])
            if weight_grad is not None and weight_grad.dtype == logits.dtype:
                weight_grad.addmm_(logits.T, part)
            elif weight_grad is not None:
                weight_grad.add_(logits.T @ part)
            del logits
        ctx.grads = hidden_grad, weight_grad
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        del ctx.grads
        return *(None if g is None else g.mul_(scale) for g in grads), *[None] * 6
