"""A batch's loss through the model's own forward pass: `kernels: none`, and any untested model."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from sweeper.knobs import TrialConfig
from sweeper.training.architectures import is_tested
from sweeper.training.attention import Attention, AttentionRule, join
from sweeper.training.batch import Batch
from sweeper.training.precision import compute_dtype
from sweeper.trial import Device

_FLAT_ATTENTION = "sweeper_flat"


class StockLoss:
    def __init__(self, model: Any, config: TrialConfig, device: Device) -> None:
        self.forward, self._config, self._device = model, config, device
        # Elsewhere a flat row could leak between examples, through recurrence or position biases.
        self._flat = is_tested(model)
        model.config._attn_implementation = _FLAT_ATTENTION if self._flat else config.attention
        self.working_tensors: list[Tensor] = []
        self.offloading: Any = partial(torch.autograd.graph.save_on_cpu, pin_memory=True)
        if config.checkpointing == "selective":
            for layer in model.model.layers:
                plain = partial(type(layer.mlp).forward, layer.mlp)
                layer.mlp.forward = partial(checkpoint, plain, use_reentrant=False)
        elif config.checkpointing:
            offloaded = config.checkpointing == "offload"
            wrap = (
                partial(_offloaded, self) if offloaded else partial(checkpoint, use_reentrant=False)
            )
            # The public switch is named differently across the supported transformers versions.
            model._set_gradient_checkpointing(True, wrap)

    def __call__(self, batch: Batch, hits: Tensor | None = None) -> Tensor:
        """The sum of the loss over the batch's trained tokens. `hits` counts those guessed."""
        rows = 1 if self._flat else len(batch.lengths)
        inputs: dict[str, Any] = {"input_ids": batch.tokens.view(rows, -1)}
        if self._flat:
            inputs["position_ids"] = batch.positions[None]
            inputs["flat_attention"] = Attention(batch, self._config.attention, self._device)
        dtype = compute_dtype(self._config.precision)
        with torch.autocast(batch.numbers.device.type, dtype, enabled=dtype != torch.float32):
            logits = self.forward(**inputs, use_cache=False).logits
        if hits is not None:
            hits += (logits.argmax(-1).flatten()[batch.predictors] == batch.targets).sum()
        labels = torch.full_like(batch.tokens, -100).index_copy_(0, batch.predictors, batch.targets)
        return F.cross_entropy(logits.flatten(0, 1).float(), labels, reduction="sum")


def _offloaded(loss: StockLoss, function: Any, *arguments: Any, **keywords: Any) -> Any:
    with loss.offloading():
        return checkpoint(function, *arguments, use_reentrant=False, **keywords)


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, flat_attention: Attention, **rule: Any
) -> tuple[Tensor, None]:
    # Under autocast the rotation, and quantized layers, leave these in fp32.
    autocast = torch.is_autocast_enabled(q.device.type)
    dtype = torch.get_autocast_dtype(q.device.type) if autocast else v.dtype
    q, k, v = (x.squeeze(0).transpose(0, 1).to(dtype) for x in (q, k, v))
    settings = AttentionRule(rule["scaling"], rule.get("sliding_window"), rule.get("softcap"))
    return join(flat_attention(q, k, v, settings))[None], None


AttentionInterface.register(_FLAT_ATTENTION, _attend)
