"""A model's RMSNorm module, run through the fused operation."""

from typing import Any

import torch
from torch import Tensor

from sweeper.models.fused.compute import Compute
from sweeper.models.fused.gradients import add_gradient


class Norm:
    def __init__(self, module: Any, compute: Compute, offset: float) -> None:
        eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
        self._ops, self._dtype, self.weight = compute.ops, compute.dtype, module.weight
        self._settings = (module.weight, eps, offset)

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim > 2:
            return self(x.flatten(0, -2)).view(x.shape)
        return self._ops.rms_norm(x, *self._settings, self._dtype)[0]

    def after_adding(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""
        return self._ops.rms_norm(x, *self._settings, self._dtype, residual)

    def backward_(self, grad: Tensor, x: Tensor, residual_grad: Tensor | None = None) -> Tensor:
        """The gradient of `x`, plus `residual_grad`. `grad` is overwritten with the norm of `x`."""
        if x.ndim > 2:
            return self.backward_(grad.flatten(0, -2), x.flatten(0, -2)).view(x.shape)
        x_grad, weight_grad = self._ops.rms_norm_backward_(grad, x, *self._settings, residual_grad)
        if weight_grad is not None:
            add_gradient(self.weight, weight_grad)
        return x_grad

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
        # Autograd may have handed the same gradient to another branch too.
        own = grad.clone(memory_format=torch.contiguous_format)
        return ctx.norm.backward_(own, ctx.saved_tensors[0]), None, None
