"""A batch's loss through the model's own forward pass: `kernels: none`, and any untested model."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from sweeper.core.internals import set_attention, set_checkpointing, takes_any_attention
from sweeper.core.knobs import TrialConfig
from sweeper.devices.backend import Backend
from sweeper.devices.device import Device
from sweeper.training.architectures import is_tested
from sweeper.training.attention import Attention, AttentionRule, join
from sweeper.training.batch import Batch
from sweeper.training.offload import Offloader
from sweeper.training.precision import compute_dtype

_FLAT_ATTENTION, _UNGROUPED_ATTENTION = "sweeper_flat", "sweeper_ungrouped_sdpa"


class StockLoss:
    """Making one sets the model's attention and checkpointing."""

    def __init__(
        self, model: PreTrainedModel, config: TrialConfig, device: Device, backend: Backend
    ) -> None:
        self.forward, self._config, self._device = model, config, device
        # Elsewhere a flat row could leak between examples, through recurrence or position biases.
        self._flat = is_tested(model)
        set_attention(
            model, _FLAT_ATTENTION if self._flat else _padded_attention(model, config, device)
        )
        self.working_tensors: list[Tensor] = []
        self._offloader = Offloader(backend)
        if config.checkpointing == "selective":
            for layer in model.model.layers:
                plain = partial(type(layer.mlp).forward, layer.mlp)
                layer.mlp.forward = partial(checkpoint, plain, use_reentrant=False)
        elif config.checkpointing:
            wrap = partial(checkpoint, use_reentrant=False)
            if config.checkpointing == "offload":
                wrap = partial(_offloaded, self._offloader)
            set_checkpointing(model, wrap)

    def __call__(self, batch: Batch, tally: Tensor | None = None) -> Tensor:
        """The sum of the loss over the batch's trained tokens. `Trainer.tally` says the rest."""
        self._offloader.begin_batch()
        rows = 1 if self._flat else len(batch.lengths)
        inputs: dict[str, object] = {"input_ids": batch.tokens.view(rows, -1)}
        if self._flat:
            inputs["position_ids"] = batch.positions[None]
            inputs["flat_attention"] = Attention(batch, self._config.attention, self._device)
        dtype = compute_dtype(self._config.precision)
        with torch.autocast(batch.numbers.device.type, dtype, enabled=dtype != torch.float32):
            logits = self.forward(**inputs, use_cache=False).logits
        labels = torch.full_like(batch.tokens, -100).index_copy_(0, batch.predictors, batch.targets)
        losses = F.cross_entropy(logits.flatten(0, 1).float(), labels, reduction="none")
        if tally is not None:
            tally[0] = losses[batch.predictors]
            tally[1] = logits.argmax(-1).flatten()[batch.predictors] == batch.targets
        return losses.sum()


def _padded_attention(model: PreTrainedModel, config: TrialConfig, device: Device) -> str:
    """Of a GPU's lean kernels only flash attention takes grouped heads.

    transformers leaves them grouped all the same, and torch then holds every pair of tokens' score.
    """
    flash = device.flash_attention and config.precision != "fp32"
    grouped = any(getattr(module, "num_key_value_groups", 1) > 1 for module in model.modules())
    replaceable = config.attention == "sdpa" and takes_any_attention(model)
    if device.efficient_attention and grouped and replaceable and not flash:
        return _UNGROUPED_ATTENTION
    return config.attention


def _attend_ungrouped(
    module: object, q: Tensor, k: Tensor, v: Tensor, *arguments: object, **keywords: object
) -> object:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    # Of the module, transformers reads only this and the number of groups.
    ungrouped = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return AttentionInterface()["sdpa"](ungrouped, q, k, v, *arguments, **keywords)


def _offloaded(
    offloader: Offloader, function: Callable[..., object], *arguments: object, **keywords: Any
) -> object:
    with offloader.saving():
        return checkpoint(function, *arguments, use_reentrant=False, **keywords)


def _attend(
    module: object,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    flat_attention: Attention,
    **rule: Any,
) -> tuple[Tensor, None]:
    # Under autocast the rotation, and quantized layers, leave these in fp32.
    autocast = torch.is_autocast_enabled(q.device.type)
    dtype = torch.get_autocast_dtype(q.device.type) if autocast else v.dtype
    q, k, v = (x.squeeze(0).transpose(0, 1).to(dtype) for x in (q, k, v))
    settings = AttentionRule(rule["scaling"], rule.get("sliding_window"), rule.get("softcap"))
    return join(flat_attention(q, k, v, settings))[None], None


AttentionInterface.register(_FLAT_ATTENTION, _attend)
AttentionInterface.register(_UNGROUPED_ATTENTION, _attend_ungrouped)
AttentionMaskInterface.register(_UNGROUPED_ATTENTION, AttentionMaskInterface()["sdpa"])
