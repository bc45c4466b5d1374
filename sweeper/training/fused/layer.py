"""A decoder layer as one step of autograd, under each kind of checkpointing.

| `checkpointing` | kept for backward |
| --- | --- |
| `false` | the stream before each block, queries, keys, values, attention's result, gate and up |
| `selective` | the same without gate and up, which are the widest |
| `true` | the layer's input |
| `offload` | the layer's input, in the host's memory |
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sweeper.knobs import TrialConfig
from sweeper.training.fused.blocks import AttentionBlock, Context, Kept, MlpBlock
from sweeper.training.fused.offload import Offloader
from sweeper.training.fused.projections import Grads
from sweeper.training.precision import compute_dtype


class Layer:
    def __init__(self, module: Any, model_config: Any, config: TrialConfig, ops: ModuleType):
        dtype = compute_dtype(config.precision)
        self.attention = AttentionBlock(module, model_config, ops, dtype)
        self.mlp = MlpBlock(module, model_config, ops, dtype)
        self.checkpointing, self.random = config.checkpointing, config.lora_dropout > 0
        self.parameters = [p for p in module.parameters() if p.requires_grad]
        groups = [self.attention.inputs, self.attention.output, self.mlp.inputs, self.mlp.output]
        self.copies = [pair for group in groups for pair in group.copies]

    def __call__(self, x: Tensor, context: Context, offloader: Offloader | None) -> Tensor:
        if torch.is_grad_enabled():
            return _LayerFunction.apply(x, self, context, offloader, *self.parameters)
        return self.run(x, context, None)

    def run(
        self, x: Tensor, context: Context, kept: tuple[Kept, Kept] | None, replay: bool = False
    ) -> Any:
        first, second = kept or (None, None)
        keep_wide = self.checkpointing != "selective"
        return self.mlp.forward(
            x, self.attention.forward(x, context, first), context, second, keep_wide, replay
        )


class _LayerFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, layer: Layer, context: Context, offloader: Offloader | None, *_: Tensor
    ) -> Tensor:
        replayed = layer.checkpointing in (True, "offload")
        ctx.layer, ctx.context, ctx.offloader = layer, context, offloader
        ctx.kept = None if replayed else ({}, {})
        ctx.random_state = _random_state(x.device) if replayed and layer.random else None
        if offloader:
            offloader.push(x)
        else:
            ctx.save_for_backward(x)
        return layer.run(x, context, ctx.kept)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, context, kept = ctx.layer, ctx.context, ctx.kept
        x = ctx.offloader.pop() if ctx.offloader else ctx.saved_tensors[0]
        if kept is None:
            kept = {}, {}
            with _replaying(ctx.random_state, x.device):
                layer.run(x, context, kept, replay=True)
        grads: Grads = {}
        grad = layer.mlp.backward(grad, kept[1], grads)
        x_grad = layer.attention.backward(grad, x, context, kept[0], grads, ctx.needs_input_grad[0])
        del ctx.context
        return x_grad, None, None, None, *(grads.pop(p) for p in layer.parameters)


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


@contextmanager
def _replaying(state: Tensor | None, device: torch.device) -> Iterator[None]:
    """Draw the same dropout masks as the forward pass did."""
    if state is None:
        yield
        return
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        if device.type == "cuda":
            torch.cuda.set_rng_state(state, device)
        else:
            torch.set_rng_state(state)
        yield
