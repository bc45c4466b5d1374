"""Causal attention over a flat row of examples, which never computes across two of them."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sweeper.core.internals import EFFICIENT_ATTENTION, FLASH_ATTENTION
from sweeper.core.knobs import TrialConfig
from sweeper.devices.device import Device
from sweeper.models.batch import Batch
from sweeper.models.held_prefix import Slot
from sweeper.models.widened_attention import WidenedAttention

# On Hopper, long rows go to cuDNN's kernel; the threshold is a guess that no run has checked. cuDNN
# plans anew for each shape, so it serves only batches whose shape recurs.
_CUDNN_FROM_LENGTH = 1024
_WIDTH_MULTIPLE, _WIDEST_FLASH_HEAD = 8, 256  # what the GPU's kernels ask of a head
_FROM_TOP_LEFT, _FROM_BOTTOM_RIGHT = 1, 2  # the memory-efficient kernel's causal masks


@dataclass(frozen=True)
class AttentionRule:
    """How one layer scores and masks."""

    scale: float
    window: int | None = None  # a token sees this many, itself included
    softcap: float | None = None
    sinks: Tensor | None = None  # for each head, the score of one more key, which has no value


def takes_cudnn(batch: Batch, config: TrialConfig, device: Device) -> bool:
    """cuDNN gets only whole rows of the one length that recurs, and never a mask."""
    has_cudnn = config.attention == "flash" and device.cudnn_attention
    is_long = max(batch.key_lengths) >= _CUDNN_FROM_LENGTH
    return has_cudnn and is_long and batch.full_length and not batch.is_shared


class Attention:
    """Attention for one batch. Queries, keys and values are `(tokens, heads, width)`.

    Keys and values go through `spread` first. A segment with a shared prefix then has fewer queries
    than keys, and its last query sees its last key.
    """

    def __init__(self, batch: Batch, config: TrialConfig, device: Device) -> None:
        self._kind = config.attention
        self._lengths, self._key_lengths = batch.lengths, batch.key_lengths
        self.windows: set[int] = set()  # that it has been asked for
        self._efficient, self._key_places = device.efficient_attention, batch.key_places
        self._longest, self._longest_segment = max(batch.key_lengths), max(batch.lengths)
        self._offsets = self._key_offsets = batch.offsets.to(torch.int32)
        if batch.is_shared:
            self._key_offsets = batch.key_offsets.to(torch.int32)
        self._cudnn = takes_cudnn(batch, config, device)
        self._masks: dict[tuple[int | None, torch.dtype], Tensor] = {}
        # A batch that stands in for shared ones has to hold their mask too.
        self._is_always_masked = batch.gathers_anyway
        self._is_widened = batch.is_rounded and config.attention != "eager"
        self._prefix = batch.prefix
        self._is_prefix = batch.is_prefix
        self._distinct_keys = sum(batch.lengths) + len(batch.prefix or ())
        is_in_order = sum(batch.key_lengths) == self._distinct_keys and not batch.gathers_anyway
        self._gathered = None if is_in_order else batch.key_places

    def spread(self, x: Tensor, slot: Slot) -> Tensor:
        """From a row for each distinct token, one for each token of each example."""
        if self._prefix and self._is_prefix:
            self._prefix.hold(slot, x)
        elif self._prefix:
            x = self._prefix.before(slot, x)
        return x.index_select(0, self._gathered) if self._gathered is not None else x

    def apart(self, x: Tensor) -> Tensor:
        """Once keys and values are spread, a view beside their originals must not keep those."""
        is_view = x.untyped_storage().nbytes() > x.nbytes
        return x.clone() if self._key_places is not None and is_view else x

    def summed_back(self, grad: Tensor, slot: Slot) -> Tensor:
        """The gradient of `spread`. It is summed in fp32."""
        dtype = grad.dtype
        if self._gathered is not None:
            total = grad.new_zeros(self._distinct_keys, *grad.shape[1:], dtype=torch.float32)
            grad = total.index_add_(0, self._gathered, grad.float())
        if self._prefix and self._is_prefix:
            grad = self._prefix.give_gradient(slot, grad)
        elif self._prefix:
            grad = self._prefix.take_gradient(slot, grad)
        return grad.to(dtype).contiguous()

    def spread_differentiably(self, x: Tensor, slot: Slot) -> Tensor:
        """`spread` as a step of autograd, for use outside a fused layer."""
        if self._prefix is None and self._key_places is None:
            return x
        return _Spread.apply(x, self, slot)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> list[Tensor]:
        """The result in consecutive pieces, so that nobody need keep a joined copy too."""
        window = rule.window if rule.window and rule.window < self._longest else None
        self.windows |= {rule.window} if rule.window else set()
        if self._kind != "eager" and (rule.softcap or rule.sinks is not None):
            raise ValueError("Only eager attention computes soft caps and sinks.")
        width = q.shape[-1]
        if self._efficient and self._kind != "eager" and (missing := -width % _WIDTH_MULTIPLE):
            # Zeros change no score. Without them a GPU would fall back to quadratic attention.
            q, k, v = (F.pad(x, (0, missing)) for x in (q, k, v))
            return [piece[..., :-missing] for piece in self(q, k, v, rule)]
        if self._kind == "flash" and v.shape[-1] == width <= _WIDEST_FLASH_HEAD:
            return [self._flash(q, k, v, rule.scale, window)]
        if self._efficient or self._kind == "eager":
            k, v = (_repeat_heads(x, q.shape[1]) for x in (k, v))
        if self._efficient and self._kind != "eager" and not window:
            return [self._memory_efficient(q, k, v, rule.scale)]
        if len(set(self._lengths)) == 1 and self._key_places is None:
            return [self._dense(q, k, v, len(self._lengths), rule)]
        keys, values = (x.split(list(self._key_lengths)) for x in (k, v))
        pieces = zip(q.split(list(self._lengths)), keys, values, strict=True)
        return [self._dense(q, k, v, 1, rule) for q, k, v in pieces]

    def _flash(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if self._cudnn and not window:
            backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
            with sdpa_kernel(backends, set_priority=True):
                return self._dense(q, k, v, len(self._lengths), AttentionRule(scale))
        sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        return FLASH_ATTENTION(
            *(q, k, v),
            cum_seq_q=self._offsets,
            cum_seq_k=self._key_offsets,
            max_q=self._longest_segment,
            max_k=self._longest,
            dropout_p=0.0,
            is_causal=True,  # which this kernel aligns at the bottom right
            return_debug_mask=False,
            scale=scale,
            **sides,
        )[0]

    def _memory_efficient(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """The variable-length kernel for fp32, and for cards older than Ampere."""
        return EFFICIENT_ATTENTION(
            *(q[None], k[None], v[None]),
            bias=None,
            cu_seqlens_q=self._offsets,
            cu_seqlens_k=self._key_offsets,
            max_seqlen_q=self._longest_segment,
            max_seqlen_k=self._longest,
            dropout_p=0.0,
            custom_mask_type=_FROM_TOP_LEFT if self._key_places is None else _FROM_BOTTOM_RIGHT,
            compute_log_sumexp=torch.is_grad_enabled(),
            scale=scale,
        )[0].squeeze(0)

    def _mask(self, window: int | None, dtype: torch.dtype, where: torch.device) -> Tensor:
        """To add to the scores. Every segment and layer takes its part of this one tensor."""
        if (window, dtype) not in self._masks:
            # A GPU's kernel wants each row to start at a multiple of 16 elements.
            shape = self._longest, -(-self._longest // 16) * 16
            visible = torch.ones(shape, dtype=torch.bool, device=where).tril_()
            visible.triu_(1 - (window or self._longest))
            hidden = torch.full(shape, float("-inf"), dtype=dtype, device=where)
            self._masks[window, dtype] = hidden.masked_fill_(visible, 0)
        return self._masks[window, dtype]

    def _dense(self, q: Tensor, k: Tensor, v: Tensor, count: int, rule: AttentionRule) -> Tensor:
        """Attention over `count` segments of one size."""
        q, k, v = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in (q, k, v))
        length, shared = k.shape[2], k.shape[2] - q.shape[2]
        window = rule.window if rule.window and rule.window < length else None
        mask = None
        is_widened = self._is_widened and q.dtype != torch.float32 and q.shape[-1] == v.shape[-1]
        if self._kind == "eager" or window or shared or self._is_always_masked:
            dtype = torch.float32 if is_widened else q.dtype
            mask = self._mask(window, dtype, q.device)[shared:length, :length]
        if self._kind == "eager" and mask is not None:
            scores = q @ k.mT * rule.scale
            if rule.softcap:
                scores = torch.tanh(scores / rule.softcap) * rule.softcap
            scores = scores + mask
            if rule.sinks is not None:
                sinks = rule.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
                scores = torch.cat([scores, sinks], -1)
            mixed = scores.softmax(-1, dtype=torch.float32)[..., :length].to(v.dtype) @ v
        elif is_widened:
            mixed = WidenedAttention.apply(q, k, v, mask, rule.scale)
        else:
            grouped = q.shape[1] != k.shape[1]
            mixed = F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, scale=rule.scale, enable_gqa=grouped
            )
        return mixed.transpose(1, 2).flatten(0, 1)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, attention: Attention, slot: Slot) -> Tensor:
        ctx.attention = attention
        ctx.slot = slot
        return attention.spread(x, slot).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.attention.summed_back(grad, ctx.slot), None, None


def join(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1).flatten(1, 2)
