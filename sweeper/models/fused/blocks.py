"""The two halves of a decoder layer, forward and backward, derived by hand.

A forward pass writes what backward needs into `kept`, and backward pops each entry as it uses it,
so memory is freed at the earliest moment. Norms and the gated unit are recomputed, never kept.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from sweeper.core.files import Json
from sweeper.models.architectures import ARCHITECTURES, GELU, activation
from sweeper.models.attention import Attention, AttentionRule, join
from sweeper.models.fused.compute import Compute
from sweeper.models.fused.norm import Norm
from sweeper.models.fused.projections import LowRank, Projections

Kept = Json


@dataclass(frozen=True)
class Context:
    """What a layer needs to know of the batch."""

    attention: Attention
    cos: Tensor
    sin: Tensor
    training: bool
    rows: Tensor | None = None  # In the last layer, only these are needed once they have attended.

    def selected(self, x: Tensor) -> Tensor:
        return x if self.rows is None else x.index_select(0, self.rows)

    def among_all(self, grad: Tensor) -> Tensor:
        """The gradient of `selected`."""
        if self.rows is None:
            return grad
        return grad.new_zeros(len(self.cos), grad.shape[1]).index_add_(0, self.rows, grad)


class AttentionBlock:
    def __init__(self, layer: Any, config: PreTrainedConfig, compute: Compute) -> None:
        module, architecture = layer.self_attn, ARCHITECTURES[config.model_type]

        def norm(module: Any) -> Norm:
            return Norm(module, compute, architecture.norm_offset)

        names = ["qkv_proj"] if hasattr(module, "qkv_proj") else ["q_proj", "k_proj", "v_proj"]
        self.inputs = Projections([getattr(module, name) for name in names], compute)
        self.output = Projections([module.o_proj], compute)
        self._ops, self._dtype, self._head_width = compute.ops, compute.dtype, module.head_dim
        self._heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        self._one_matrix = len(names) == 1
        self._norm = norm(layer.input_layernorm)
        self._q_norm = norm(module.q_norm) if hasattr(module, "q_norm") else None
        self._k_norm = norm(module.k_norm) if hasattr(module, "k_norm") else None
        sandwich = architecture.sandwich_norms
        self._out_norm = norm(layer.post_attention_layernorm) if sandwich else None
        window_owner = config if architecture.window_in_config else module
        window = getattr(window_owner, "sliding_window", None)
        # Gemma 3 has the setting too, but its attention ignores it.
        softcap = module.attn_logit_softcapping if config.model_type == "gemma2" else None
        self._rule = AttentionRule(module.scaling, window, softcap)

    def forward(self, x: Tensor, context: Context, kept: Kept | None) -> Tensor:
        """What this block adds to the residual stream `x`."""
        normed = self._norm(x)
        low = self.inputs.reduce(normed, context.training)
        parts = self.inputs.outputs(normed, low)
        del normed
        parts = [part.unflatten(1, (-1, self._head_width)) for part in parts]
        q, k, v = parts[0].split(self._heads, 1) if self._one_matrix else parts
        if self._q_norm and self._k_norm:
            if kept is not None:
                kept["before_norms"] = context.attention.apart(q), context.attention.apart(k)
            q, k = self._q_norm(q), self._k_norm(k)
        self._ops.rope_(q, k, context.cos, context.sin)

        # The attention kernels bring their own backward passes, so autograd records this one call.
        k = context.attention.spread(k, (self, "keys"))
        v = context.attention.spread(v, (self, "values"))
        q = context.attention.apart(q)
        del parts
        leaves = [t.detach().requires_grad_(kept is not None) for t in (q, k, v)]
        with torch.set_grad_enabled(kept is not None):
            pieces = context.attention(leaves[0], leaves[1], leaves[2], self._rule)
        mixed = context.selected(join(pieces).flatten(1))
        out_low = self.output.reduce(mixed, context.training)
        (out,) = self.output.outputs(mixed, out_low)
        if kept is not None:
            kept.update(low=low, leaves=leaves, pieces=pieces, out_low=out_low)
            if self._out_norm:
                kept["out"] = out
        return self._out_norm(out) if self._out_norm else out

    def backward(
        self, grad: Tensor, x: Tensor, context: Context, kept: Kept, x_needed: bool
    ) -> Tensor | None:
        """From the gradient of `x` plus this block's output, that of `x`."""
        out_grads = [_output_grad(grad, self._out_norm, kept).to(self._dtype)]
        pieces, low = kept.pop("pieces"), kept.pop("out_low")
        low_grad = self.output.low_grad(out_grads, low)
        self.output.add_weight_grads(
            context.selected(join(pieces).flatten(1)), out_grads, low, low_grad
        )
        mixed_grad = context.among_all(self.output.input_grad(out_grads, low_grad))
        mixed_grad = mixed_grad.view(len(x), -1, self._head_width)
        piece_grads = mixed_grad.split([len(piece) for piece in pieces])
        leaf_grads = torch.autograd.grad(pieces, kept.pop("leaves"), piece_grads)
        q_grad = leaf_grads[0].contiguous()
        k_grad = context.attention.summed_back(leaf_grads[1], (self, "keys"))
        v_grad = context.attention.summed_back(leaf_grads[2], (self, "values"))
        del out_grads, pieces, mixed_grad, piece_grads, leaf_grads

        self._ops.rope_(q_grad, k_grad, context.cos, context.sin, backward=True)
        if self._q_norm and self._k_norm:
            q, k = kept.pop("before_norms")
            q_grad = self._q_norm.backward_(q_grad, q)
            k_grad = self._k_norm.backward_(k_grad, k)
        part_grads = [g.flatten(1) for g in (q_grad, k_grad, v_grad)]
        if self._one_matrix:
            part_grads = [torch.cat(part_grads, 1)]
        low = kept.pop("low")
        if x_needed or self._norm.weight.requires_grad:
            return _through_inputs(
                self.inputs, part_grads, low, self._norm, x, context.among_all(grad)
            )
        low_grad = self.inputs.low_grad(part_grads, low)
        self.inputs.add_weight_grads(self._norm(x), part_grads, low, low_grad)
        return None


class MlpBlock:
    def __init__(self, layer: Any, config: PreTrainedConfig, compute: Compute) -> None:
        module, architecture = layer.mlp, ARCHITECTURES[config.model_type]

        def norm(module: Any) -> Norm:
            return Norm(module, compute, architecture.norm_offset)

        names = ["gate_up_proj"] if hasattr(module, "gate_up_proj") else ["gate_proj", "up_proj"]
        self.inputs = Projections([getattr(module, name) for name in names], compute)
        self.output = Projections([module.down_proj], compute)
        self._ops, self._dtype, self._gelu = compute.ops, compute.dtype, activation(config) == GELU
        sandwich = architecture.sandwich_norms
        self._norm = norm(
            layer.pre_feedforward_layernorm if sandwich else layer.post_attention_layernorm
        )
        self._out_norm = norm(layer.post_feedforward_layernorm) if sandwich else None

    def forward(
        self,
        x: Tensor,
        attended: Tensor,
        context: Context,
        kept: Kept | None,
        keep_wide: bool,
        replay: bool,
    ) -> Tensor | None:
        """The layer's output. A `replay` only fills `kept`, so it skips the last product."""
        normed, stream = self._norm.after_adding(attended, x)
        del attended
        low = self.inputs.reduce(normed, context.training)
        wide = self.inputs.outputs(normed, low)
        del normed
        active = self._ops.glu(*gate_and_up(wide), self._gelu)
        out_low = self.output.reduce(active, context.training)
        if kept is not None:
            kept.update(stream=stream, low=low, out_low=out_low, wide=wide if keep_wide else None)
        del wide
        if replay and not self._out_norm:
            return None
        (out,) = self.output.outputs(active, out_low)
        del active
        if self._out_norm:
            if kept is not None:
                kept["out"] = out
            out = self._out_norm(out)
        return out.add_(stream) if out.dtype == stream.dtype else stream + out

    def backward(self, grad: Tensor, kept: Kept) -> Tensor:
        """From the gradient of the layer's output, that of the stream between its two blocks."""
        stream, low, out_low = kept.pop("stream"), kept.pop("low"), kept.pop("out_low")
        wide = kept.pop("wide") or self.inputs.outputs(self._norm(stream), low)
        out_grads = [_output_grad(grad, self._out_norm, kept).to(self._dtype)]
        low_grad = self.output.low_grad(out_grads, out_low)
        active = self.output.input_grad(out_grads, low_grad)
        # After this `active` holds the activations, and `wide` the gradients of gate and up.
        self._ops.glu_backward_(active, *gate_and_up(wide), self._gelu)
        self.output.add_weight_grads(active, out_grads, out_low, low_grad)
        del active, out_grads
        return _through_inputs(self.inputs, wide, low, self._norm, stream, grad)


def _output_grad(grad: Tensor, out_norm: Norm | None, kept: Kept) -> Tensor:
    """The gradient of a block's last product. The stream's own, `grad`, is needed again."""
    return out_norm.backward_(grad.clone(), kept.pop("out")) if out_norm else grad


def _through_inputs(
    inputs: Projections,
    output_grads: list[Tensor],
    low: LowRank | None,
    norm: Norm,
    x: Tensor,
    residual_grad: Tensor,
) -> Tensor:
    """Backward through a block's first products and its norm. Returns the gradient of `x`."""
    low_grad = inputs.low_grad(output_grads, low)
    normed = inputs.input_grad(output_grads, low_grad)
    x_grad = norm.backward_(normed, x, residual_grad)  # Only now does `normed` hold the norm of x.
    inputs.add_weight_grads(normed, output_grads, low, low_grad)
    return x_grad


def gate_and_up(wide: list[Tensor]) -> list[Tensor]:
    return wide if len(wide) == 2 else list(wide[0].chunk(2, 1))
