"""A model's RMSNorm module, run through the fused operation."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sweeper.training.fused.projections import Grads


class Norm:
    def __init__(self, module: Any, ops: ModuleType, offset: float, dtype: torch.dtype) -> None:
        eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
        self._ops, self._dtype, self.weight = ops, dtype, module.weight
        self._settings = (module.weight, eps, offset)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, len(self.weight))
        return self._ops.rms_norm(rows, *self._settings, self._dtype)[0].view(x.shape)

    def after_adding(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""
        return self._ops.rms_norm(x, *self._settings, self._dtype, residual)

    def backward(
        self, grad: Tensor, x: Tensor, grads: Grads, residual_grad: Tensor | None = None
    ) -> Tensor:
        """The gradient of `x`, plus `residual_grad`. The weight's goes into `grads`."""
        width = len(self.weight)
        x_grad, weight_grad = self._ops.rms_norm_backward(
            grad.reshape(-1, width), x.reshape(-1, width), *self._settings, residual_grad
        )
        if weight_grad is not None:
            grads[self.weight] = weight_grad
        return x_grad.view(x.shape)

    def differentiable(self, x: Tensor) -> Tensor:
        """The norm as a step of autograd, for use outside a fused layer."""
        return _NormFunction.apply(x, self.weight, self)


class _NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, norm: Norm) -> Tensor:
        ctx.save_for_backward(x)
        ctx.norm = norm
        return norm(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads: Grads = {}
        x_grad = ctx.norm.backward(grad, ctx.saved_tensors[0], grads)
        return x_grad, grads.get(ctx.norm.weight), None
