"""The output layer and its loss in one step, a chunk of tokens at a time.

Each chunk's logits turn into their own gradient and are multiplied back at once, so the forward
pass yields the gradients too and no logits outlive their chunk.
"""

from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .products import add_product_, onednn_product

# The logits' gradient lies between -1 and 1, and most of it is below fp16's smallest number. The
# trainer's loss scale arrives only in backward, so in fp16 it gets a scale of its own.
_FP16_SCALE = 2.0**15


@dataclass(frozen=True)
class _Settings:
    ops: ModuleType
    softcap: float
    chunk: int
    widening: bool
    with_grad: bool
    per_token: bool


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
    per_token: bool = False,
) -> Tensor:
    """The cross-entropy of `hidden @ weight.T`, over `chunk` rows at a time: summed, or per token.

    `tally` is `(2, rows)`. It gets each row's loss, and 1 where the target has the largest logit.
    `widening` is as in `add_product_`.
    """
    settings = _Settings(ops, softcap, chunk, widening, torch.is_grad_enabled(), per_token)
    return _LinearCrossEntropy.apply(hidden, weight, bias, targets, settings, tally)


def _suits_onednn(x: Tensor) -> bool:
    """On a product as wide as the vocabulary it is up to twice as fast as the default, MKL."""
    return x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def _logits(hidden: Tensor, matrix: Tensor) -> Tensor:
    if _suits_onednn(hidden):
        return onednn_product(hidden, matrix.T)
    return hidden @ matrix.T


class _LinearCrossEntropy(torch.autograd.Function):
    """It computes the gradients in its forward pass, while each chunk of logits is at hand.

    Losses per token get their weights only in backward. Those scale the rows of the hidden states'
    gradient, but a trained head's gradient is a sum over rows, and must wait for them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        settings: _Settings,
        tally: Tensor | None,
    ) -> Tensor:
        ctx.settings, ctx.waits = settings, settings.per_token and weight.requires_grad
        if ctx.waits:
            ctx.save_for_backward(hidden, weight, bias, targets)
        now = replace(settings, with_grad=settings.with_grad and not ctx.waits)
        losses, ctx.grads = _in_chunks(hidden, weight, bias, targets, now, tally)
        ctx.scale = _gradient_scale(hidden)
        return losses if settings.per_token else losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads, grad = ctx.grads, grad.float()
        del ctx.grads
        if ctx.waits:
            largest = grad.abs().max().clamp(min=1e-30)  # Weights above 1 could overflow fp16.
            hidden, weight, bias, targets = ctx.saved_tensors
            _, grads = _in_chunks(hidden, weight, bias, targets, ctx.settings, None, grad / largest)
            grad = largest
        elif ctx.settings.per_token:
            grad = grad[:, None]
        return *(None if g is None else g.mul_(grad / ctx.scale) for g in grads), *[None] * 3


def _gradient_scale(hidden: Tensor) -> float:
    return _FP16_SCALE if hidden.dtype == torch.float16 else 1.0


def _in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    settings: _Settings,
    tally: Tensor | None,
    row_weights: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    """Each row's loss, and the gradients of their weighted sum times `_gradient_scale`."""
    with_grad, widening = settings.with_grad, settings.widening
    summed_as = torch.float32 if hidden.dtype == torch.float16 else None
    hidden_grad = torch.empty_like(hidden, dtype=summed_as) if with_grad else None
    trained = with_grad and weight.requires_grad
    weight_grad = torch.zeros_like(weight, dtype=summed_as) if trained else None
    bias_trained = with_grad and bias is not None and bias.requires_grad
    bias_grad = weight.new_zeros(len(weight), dtype=torch.float32) if bias_trained else None
    matrix, grad_scale = weight.to(hidden.dtype), _gradient_scale(hidden) if with_grad else 0
    losses = []
    for start in range(0, len(hidden), settings.chunk):
        rows = slice(start, start + settings.chunk)
        part = hidden[rows]
        logits = _logits(part, matrix)
        if bias is not None:
            logits += bias
        if tally is not None:
            tally[1, rows] = logits.argmax(1) == targets[rows]
        losses.append(
            settings.ops.cross_entropy_(logits, targets[rows], settings.softcap, grad_scale)
        )
        if row_weights is not None:
            logits *= row_weights[rows, None]
        if hidden_grad is not None and _suits_onednn(logits):
            hidden_grad[rows] = onednn_product(logits, matrix)
        elif hidden_grad is not None:
            add_product_(hidden_grad[rows], logits, matrix, 0, widening)
        if weight_grad is not None:
            add_product_(weight_grad, logits.T, part, 1, widening)
        if bias_grad is not None:
            bias_grad += logits.sum(0, dtype=torch.float32)
        del logits
    every = torch.cat(losses)
    if tally is not None:
        tally[0] = every
    return every, (hidden_grad, weight_grad, bias_grad)
