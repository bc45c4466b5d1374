"""The fused layers write each parameter's gradient themselves, as its product is computed.

Through autograd, adding it to an earlier micro-batch's would take a further launch and a copy.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sweeper.core.internals import viewed_tensor


def gradient_of(parameter: Tensor) -> tuple[Tensor, int]:
    """Its gradient, and the `beta` that adds a product to it: 0 if it holds nothing yet."""
    if (grad := parameter.grad) is not None:
        return grad, 1
    parameter.grad = grad = torch.empty_like(parameter)
    return grad, 0


def stacked_gradient_of(parameters: Sequence[Tensor]) -> tuple[Tensor, int]:
    """The same for parameters of one shape, whose gradients are the slices of one tensor."""
    grads = [p.grad for p in parameters if p.grad is not None]
    if not grads:
        stack = parameters[0].new_empty(len(parameters), *parameters[0].shape)
    elif (existing := stack_of(grads)) is not None:
        return existing, 1
    else:
        stack = torch.stack(grads)
    for parameter, grad in zip(parameters, stack.unbind(), strict=True):
        parameter.grad = grad
    return stack, int(bool(grads))


def add_gradient(parameter: Tensor, grad: Tensor) -> None:
    grad = grad.to(parameter.dtype)
    parameter.grad = grad if parameter.grad is None else parameter.grad.add_(grad)


def stack_of(slices: Sequence[Tensor]) -> Tensor | None:
    """The tensor that these were unbound from, if they were."""
    stack = viewed_tensor(slices[0])
    if stack is None or stack.shape != (len(slices), *slices[0].shape):
        return None
    return stack if all(viewed_tensor(piece) is stack for piece in slices) else None
