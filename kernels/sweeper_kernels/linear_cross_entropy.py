"""The output layer and its loss in one step, a chunk of tokens at a time.

Each chunk's logits turn into their own gradient and are multiplied back at once, so the forward
pass yields the gradients too and no logits outlive their chunk.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .products import add_product_, onednn_product

# The logits' gradient lies between -1 and 1, and most of it is below fp16's smallest number. The
# trainer's loss scale arrives only in backward, so in fp16 it gets a scale of its own.
_FP16_SCALE = 2.0**15


def linear_cross_entropy(
    ops: ModuleType,
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    softcap: float,
    chunk: int,
    tally: Tensor | None = None,
    widening: bool = False,
    bias: Tensor | None = None,
) -> Tensor:
    """The summed cross-entropy of `hidden @ weight.T`, over `chunk` rows at a time.

    `tally` is `(2, rows)`. It gets each row's loss, and 1 where the target has the largest logit.
    `widening` is as in `add_product_`.
    """
    settings = softcap, chunk, torch.is_grad_enabled(), widening
    return _LinearCrossEntropy.apply(hidden, weight, bias, ops, targets, *settings, tally)


def _suits_onednn(x: Tensor) -> bool:
    """On a product as wide as the vocabulary it is up to twice as fast as the default, MKL."""
    return x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def _logits(hidden: Tensor, matrix: Tensor) -> Tensor:
    if _suits_onednn(hidden):
        return onednn_product(hidden, matrix.T)
    return hidden @ matrix.T


class _LinearCrossEntropy(torch.autograd.Function):
    """It computes the gradients in its forward pass, while each chunk of logits is at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        ops: ModuleType,
        targets: Tensor,
        softcap: float,
        chunk: int,
        with_grad: bool,
        widening: bool,
        tally: Tensor | None,
    ) -> Tensor:
        fp16 = hidden.dtype == torch.float16
        ctx.scale, summed_as = (_FP16_SCALE, torch.float32) if fp16 else (1.0, None)
        hidden_grad = torch.empty_like(hidden, dtype=summed_as) if with_grad else None
        trained = with_grad and weight.requires_grad
        weight_grad = torch.zeros_like(weight, dtype=summed_as) if trained else None
        bias_trained = with_grad and bias is not None and bias.requires_grad
        bias_grad = weight.new_zeros(len(weight), dtype=torch.float32) if bias_trained else None
        matrix = weight.to(hidden.dtype)
        losses = []
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            part = hidden[rows]
            logits = _logits(part, matrix)
            if bias is not None:
                logits += bias
            if tally is not None:
                tally[1, rows] = logits.argmax(1) == targets[rows]
            grad_scale = ctx.scale if with_grad else 0
            losses.append(ops.cross_entropy_(logits, targets[rows], softcap, grad_scale))
            if hidden_grad is not None and _suits_onednn(logits):
                hidden_grad[rows] = onednn_product(logits, matrix)
            elif hidden_grad is not None:
                add_product_(hidden_grad[rows], logits, matrix, 0, widening)
            if weight_grad is not None:
                add_product_(weight_grad, logits.T, part, 1, widening)
            if bias_grad is not None:
                bias_grad += logits.sum(0, dtype=torch.float32)
            del logits
        ctx.grads = hidden_grad, weight_grad, bias_grad
        return torch.cat(losses, out=None if tally is None else tally[0]).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        del ctx.grads
        scale = scale.float() / ctx.scale
        return *(None if g is None else g.mul_(scale) for g in grads), *[None] * 7
