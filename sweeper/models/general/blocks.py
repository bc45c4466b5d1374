"""Fused stand-ins for single modules, as steps of autograd between their stock neighbours."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from sweeper.models.fused.blocks import gate_and_up
from sweeper.models.fused.compute import Compute
from sweeper.models.fused.norm import Norm
from sweeper.models.fused.projections import LowRank, Projections


class FusedNorm:
    def __init__(self, module: Module, compute: Compute, offset: float) -> None:
        self._norm = Norm(module, compute, offset)
        self.copies: list[tuple[Tensor, Tensor]] = []

    def __call__(self, x: Tensor) -> Tensor:
        return _in_rows(self._norm.differentiable, x)


class FusedLinear:
    """A linear layer with its adapter. It keeps its input and the low-rank activations."""

    def __init__(self, module: Module, compute: Compute) -> None:
        self.inputs, self.dtype = Projections([module], compute), compute.dtype
        self.copies, self._trained = self.inputs.copies, _any_trained([module])

    def __call__(self, x: Tensor) -> Tensor:
        arguments = self, torch.is_grad_enabled(), self._trained
        return _in_rows(lambda rows: _LinearFunction.apply(rows, *arguments), x.to(self.dtype))


class FusedMlp:
    """A gated MLP. It keeps its input, gate and up, and computes the gated unit again."""

    def __init__(self, inputs: list[Module], output: Module, compute: Compute, gelu: bool) -> None:
        self.inputs, self.output = Projections(inputs, compute), Projections([output], compute)
        self.ops, self.dtype, self.gelu = compute.ops, compute.dtype, gelu
        self.copies = self.inputs.copies + self.output.copies
        self._trained = _any_trained([*inputs, output])

    def __call__(self, x: Tensor) -> Tensor:
        arguments = self, torch.is_grad_enabled(), self._trained
        return _in_rows(lambda rows: _MlpFunction.apply(rows, *arguments), x.to(self.dtype))


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, block: FusedLinear, training: bool, _: object) -> Tensor:
        low = block.inputs.reduce(x, training)
        ctx.block = block
        _save(ctx, [x], [low])
        return block.inputs.outputs(x, low)[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (low,) = _saved(ctx)
        grads = [grad.contiguous()]
        return _backward(ctx.block.inputs, x, grads, low, ctx.needs_input_grad[0]), *[None] * 3


class _MlpFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, block: FusedMlp, training: bool, _: object) -> Tensor:
        low = block.inputs.reduce(x, training)
        wide = block.inputs.outputs(x, low)
        active = block.ops.glu(*gate_and_up(wide), block.gelu)
        out_low = block.output.reduce(active, training)
        ctx.block = block
        _save(ctx, [x, *wide], [low, out_low])
        return block.output.outputs(active, out_low)[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        block, grads = ctx.block, [grad.contiguous()]
        (x, *wide), (low, out_low) = _saved(ctx)
        low_grad = block.output.low_grad(grads, out_low)
        active = block.output.input_grad(grads, low_grad)
        # After this `active` holds the activations, and `wide` the gradients of gate and up.
        block.ops.glu_backward_(active, *gate_and_up(wide), block.gelu)
        block.output.add_weight_grads(active, grads, out_low, low_grad)
        del active
        return _backward(block.inputs, x, wide, low, ctx.needs_input_grad[0]), *[None] * 3


def _backward(
    inputs: Projections, x: Tensor, grads: list[Tensor], low: LowRank | None, x_needed: bool
) -> Tensor | None:
    low_grad = inputs.low_grad(grads, low)
    inputs.add_weight_grads(x, grads, low, low_grad)
    return inputs.input_grad(grads, low_grad) if x_needed else None


def _save(ctx: Any, tensors: list[Tensor], lows: Sequence[LowRank | None]) -> None:
    """All of it goes through autograd, so that checkpointing can drop it."""
    ctx.count = len(tensors)
    ctx.layouts = [low and (len(low.masks), list(low.lengths)) for low in lows]
    parts = ([low.values, *low.masks, *low.lengths.values()] for low in lows if low)
    ctx.save_for_backward(*tensors, *(tensor for part in parts for tensor in part))


def _saved(ctx: Any) -> tuple[list[Tensor], list[LowRank | None]]:
    saved = iter(ctx.saved_tensors)

    def take(count: int) -> list[Tensor]:
        return [next(saved) for _ in range(count)]

    def low_rank(masks: int, layers: list[int]) -> LowRank:
        return LowRank(next(saved), take(masks), dict(zip(layers, take(len(layers)), strict=True)))

    return take(ctx.count), [layout and low_rank(*layout) for layout in ctx.layouts]


def _any_trained(modules: Sequence[Module]) -> Tensor | None:
    """Backward writes the gradients itself. Any one parameter tells autograd that it must run."""
    return next((p for module in modules for p in module.parameters() if p.requires_grad), None)


def _in_rows(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        rows = function(x.reshape(-1, x.shape[-1]).contiguous())
    return rows.view(*x.shape[:-1], -1)
