"""A model's own forward pass on a batch, with our attention and checkpointing set on it."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from sweeper.core.internals import set_attention, set_checkpointing, takes_any_attention
from sweeper.core.knobs import TrialConfig
from sweeper.devices.backend import Backend
from sweeper.devices.device import Device
from sweeper.models.attention import Attention, AttentionRule, join
from sweeper.models.batch import Batch
from sweeper.models.offload import Offloaders
from sweeper.models.precision import compute_dtype

_FLAT_ATTENTION, _UNGROUPED_ATTENTION = "sweeper_flat", "sweeper_ungrouped_sdpa"


class OwnForward:
    """It takes padded rows, until `lay_flat` says otherwise."""

    def __init__(
        self, model: PreTrainedModel, config: TrialConfig, device: Device, backend: Backend
    ) -> None:
        self.model, self._config, self._device = model, config, device
        self.call: Callable[..., Any] = model  # A sharding library puts its wrapper here.
        self._offloaders = Offloaders(backend)
        self.windows: set[int] = set()  # that the model has asked the flat attention for
        self.lay_flat(False)
        if config.checkpointing == "selective":
            for layer in model.model.layers:
                plain = partial(type(layer.mlp).forward, layer.mlp)
                layer.mlp.forward = partial(checkpoint, plain, use_reentrant=False)
        elif config.checkpointing:
            wrap = partial(checkpoint, use_reentrant=False)
            if config.checkpointing == "offload":
                wrap = partial(_offloaded, self._offloaders)
            set_checkpointing(model, wrap)

    def remove(self) -> None:
        """Take the checkpointing out of the model."""
        if self._config.checkpointing == "selective":
            for layer in self.model.model.layers:
                vars(layer.mlp).pop("forward", None)
        for module in self.model.modules():
            if getattr(module, "gradient_checkpointing", False):
                module.gradient_checkpointing = False

    def lay_flat(self, is_flat: bool) -> None:
        self.is_flat, model = is_flat, self.model
        padded = _padded_attention(model, self._config, self._device)
        set_attention(model, _FLAT_ATTENTION if is_flat else padded)

    def __call__(self, batch: Batch) -> Tensor:
        """The logits, a row for each of the batch's tokens."""
        self._offloaders.begin(batch)
        rows = 1 if self.is_flat else len(batch.lengths)
        inputs: dict[str, object] = {"input_ids": batch.tokens.view(rows, -1)}
        if self.is_flat:
            attention = Attention(batch, self._config, self._device)
            inputs |= {"position_ids": batch.positions[None], "flat_attention": attention}
        try:
            with self.autocast(batch.numbers.device.type):
                return self.call(**inputs, use_cache=False).logits.flatten(0, 1)
        finally:
            if self.is_flat:
                self.windows |= attention.windows

    def autocast(self, device_type: str) -> torch.autocast:
        dtype = compute_dtype(self._config.precision)
        return torch.autocast(device_type, dtype, enabled=dtype != torch.float32)


def _padded_attention(model: PreTrainedModel, config: TrialConfig, device: Device) -> str:
    """Of a GPU's lean kernels only flash attention takes grouped heads.

    transformers leaves them grouped all the same, and torch then holds every pair of tokens' score.
    """
    flash = device.flash_attention and config.precision != "fp32"
    grouped = any(getattr(module, "num_key_value_groups", 1) > 1 for module in model.modules())
    if config.attention == "eager":
        return "eager"
    if device.efficient_attention and grouped and takes_any_attention(model) and not flash:
        return _UNGROUPED_ATTENTION
    return "sdpa"


def _attend_ungrouped(
    module: object, q: Tensor, k: Tensor, v: Tensor, *arguments: object, **keywords: object
) -> object:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    # Of the module, transformers reads only this and the number of groups.
    ungrouped = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return AttentionInterface()["sdpa"](ungrouped, q, k, v, *arguments, **keywords)


def _offloaded(
    offloaders: Offloaders, function: Callable[..., object], *arguments: object, **keywords: Any
) -> object:
    with offloaders.current.saving():
        return checkpoint(function, *arguments, use_reentrant=False, **keywords)


def _attend(
    module: object,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    flat_attention: Attention,
    **rule: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise ValueError("The model makes a mask of its own, which a flat row cannot follow.")
    # Under autocast the rotation, and quantized layers, leave these in fp32.
    autocast = torch.is_autocast_enabled(q.device.type)
    dtype = torch.get_autocast_dtype(q.device.type) if autocast else v.dtype
    q, k, v = (x.squeeze(0).transpose(0, 1).to(dtype) for x in (q, k, v))
    scale = rule.get("scaling") or q.shape[-1] ** -0.5
    settings = AttentionRule(scale, *map(rule.get, ("sliding_window", "softcap", "s_aux")))
    k = flat_attention.spread_differentiably(k, (module, "keys"))
    v = flat_attention.spread_differentiably(v, (module, "values"))
    return join(flat_attention(flat_attention.apart(q), k, v, settings))[None], None


AttentionInterface.register(_FLAT_ATTENTION, _attend)
AttentionInterface.register(_UNGROUPED_ATTENTION, _attend_ungrouped)
AttentionMaskInterface.register(_UNGROUPED_ATTENTION, AttentionMaskInterface()["sdpa"])
