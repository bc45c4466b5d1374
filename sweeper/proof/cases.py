"""A small case for each fast part. Each returns if the part is right, or if the card lacks it."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from sweeper.core.knobs import TrialConfig
from sweeper.data.example import Example
from sweeper.devices.device import Device
from sweeper.devices.opening import backend_of
from sweeper.devices.parts import Part
from sweeper.models.attention import Attention, AttentionRule, join
from sweeper.models.batch import Batch
from sweeper.proof.comparing import Disagreement, half_types, noise, require_close
from sweeper.proof.operations import prove_kernels
from sweeper_kernels.products import add_product_

_NF4_ERROR = 0.12  # Four bits keep normally distributed weights to about 9%.
_MODEL_SLACK = 3  # A model's gradients pass through a few dozen roundings.


def allocate(device: Device) -> None:
    """Both of the allocator's pools have to grow: that of small blocks, and that of large ones."""
    for rows in (4, 2**12):
        x = noise(device, torch.float32, rows, 128)
        require_close("a product", [x.T @ x], [x.cpu().T @ x.cpu()], torch.float32)


def _bf16(device: Device) -> None:
    if device.native_bf16:
        x = noise(device, torch.bfloat16, 64, 64)
        require_close("a product", [x @ x], [x.float() @ x.float()], x.dtype)


def _widening_products(device: Device) -> None:
    for dtype in half_types(device) if device.widening_products else ():
        for shape in ((32, 32), (2, 32, 32)):
            x = noise(device, dtype, *shape)
            total = noise(device, torch.float32, *shape)
            plain = total + x.float() @ x.float()
            add_product_(total, x, x, beta=1, widening=True)
            require_close("a product", [total], [plain], dtype)


def _flash_attention(device: Device) -> None:
    for dtype in half_types(device) if device.flash_attention else ():
        _compare_attention(device, "flash", dtype, _rows(37, 5, 70))


def _efficient_attention(device: Device) -> None:
    for dtype in (torch.float32, *half_types(device)) if device.efficient_attention else ():
        _compare_attention(device, "sdpa", dtype, _rows(37, 5, 70))


def _cudnn_attention(device: Device) -> None:
    for dtype in half_types(device) if device.cudnn_attention else ():
        _compare_attention(device, "flash", dtype, _rows(1024))


def _rows(*lengths: int, prefix: int = 0) -> list[Example]:
    """Random tokens, all trained. The rows have their first `prefix` tokens in common."""
    random = np.random.default_rng(0)
    rows = [random.integers(64, size=length, dtype=np.int32) for length in lengths]
    for row in rows:
        row[:prefix] = rows[0][:prefix]
    return [Example(row, np.arange(len(row)) > 0) for row in rows]


def _compare_attention(
    device: Device, kind: str, dtype: torch.dtype, rows: list[Example], share: bool = False
) -> None:
    backend = backend_of(device)
    batch = Batch.of(rows, padded=False, longest=max(map(len, rows)), lean=share, share=share)
    batch = batch.to(torch.device(backend.torch_device), backend)
    tokens = sum(batch.lengths)
    inputs = [noise(device, dtype, tokens, heads, 64) for heads in (4, 2, 2)]
    grad = noise(device, dtype, tokens, 4, 64)

    def run(kind: str, dtype: torch.dtype, window: int | None) -> list[Tensor]:
        attention = Attention(batch, TrialConfig("", attention=kind), device)
        q, k, v = (x.to(dtype, copy=True).requires_grad_() for x in inputs)
        rule = AttentionRule(scale=0.125, window=window)
        keys = attention.spread_differentiably(k, (None, "keys"))
        values = attention.spread_differentiably(v, (None, "values"))
        out = join(attention(q, keys, values, rule))
        return [out, *torch.autograd.grad(out, (q, k, v), grad.to(dtype))]

    for window in (None, 16):
        plain = run("eager", torch.float32, window)
        require_close("attention", run(kind, dtype, window), plain, dtype)


def _nf4(device: Device) -> None:
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import LinearNF4

    for dtype in half_types(device):
        layer = LinearNF4(256, 64, bias=False, compute_dtype=dtype)
        torch.nn.init.normal_(layer.weight, std=0.1)
        weight = layer.weight.data.clone()
        layer = layer.to(backend_of(device).torch_device)
        stored = dequantize_4bit(layer.weight.data, layer.weight.quant_state).float()
        error = float((stored.cpu() - weight).norm() / weight.norm())
        if not error <= _NF4_ERROR:
            raise Disagreement(f"a quantized weight differs from its original by {error:.0%}")
        x = noise(device, dtype, 8, 256).requires_grad_()
        grad = noise(device, dtype, 8, 64)
        out = layer(x)
        fast = [out, *torch.autograd.grad(out, x, grad)]
        require_close("a layer", fast, [x.float() @ stored.T, grad.float() @ stored], dtype)


def _fused_layers(device: Device) -> None:
    for method in ("lora", "full"):
        _compare_training(device, "torch", method, share=False)


def _triton(device: Device) -> None:
    prove_kernels(device)
    if Part.FUSED_LAYERS not in device.faults:
        _compare_training(device, "triton", "lora", share=False)


def _shared_prefixes(device: Device) -> None:
    """A row that continues a prefix has fewer queries than keys, which each kernel must align."""
    rows = _rows(37, 30, 70, prefix=20)
    for kind in ("flash", "sdpa") if device.flash_attention else ("sdpa",):
        _compare_attention(device, kind, half_types(device)[-1], rows, share=True)
    if Part.FUSED_LAYERS not in device.faults:
        _compare_training(device, "torch", "lora", share=True)


def _compare_training(device: Device, kernels: str, method: str, share: bool) -> None:
    """The loss and every gradient of a small model, against the stock model's in fp32."""
    from transformers import LlamaConfig, LlamaForCausalLM

    from sweeper.models.adapters import make_trainable
    from sweeper.models.loading import make_ready
    from sweeper.training.trainer import Trainer

    dtype = half_types(device)[-1]
    sizes = dict(hidden_size=64, intermediate_size=128, vocab_size=64, num_hidden_layers=1)
    heads = dict(num_attention_heads=2, num_key_value_heads=1)
    # Larger weights than usual make attention, and so the rotation, matter to the loss.
    base = LlamaForCausalLM(LlamaConfig(**sizes, **heads, initializer_range=0.1))
    for parameter in base.parameters():
        parameter.data = parameter.data.to(dtype)
    base = make_ready(base.to(backend_of(device).torch_device))
    fast = TrialConfig(
        "",
        method=method,
        kernels=kernels,
        precision="bf16" if dtype == torch.bfloat16 else "fp16",
        attention="flash" if device.flash_attention else "sdpa",
        share_prefix=share,
    )
    plain = replace(fast, kernels="none", precision="fp32", attention="eager", padding_free=False)

    def run(start: LlamaForCausalLM, config: TrialConfig) -> list[Tensor]:
        model = make_trainable(start, config, seed=0)
        random = torch.Generator().manual_seed(0)
        for name, parameter in model.named_parameters():
            if "lora_" in name:  # Half of them start at zero, which would hide the other half.
                parameter.data.copy_(0.05 * torch.randn(parameter.shape, generator=random))
        trainer = Trainer(model, config, device, longest=7)
        batch = trainer.batch(_rows(7, 6, prefix=3))
        loss = trainer.accumulate(batch, batch.n_trained)
        scale = trainer.scaler.get_scale()
        return [loss, *(cast(Tensor, each.grad).float() / scale for each in trainer.parameters)]

    expected = run(deepcopy(base).float(), plain)
    require_close("a model's gradient", run(base, fast), expected, dtype, _MODEL_SLACK)


PROOFS: dict[Part, Callable[[Device], None]] = {
    Part.EXPANDABLE_SEGMENTS: allocate,
    Part.BF16: _bf16,
    Part.WIDENING_PRODUCTS: _widening_products,
    Part.FLASH_ATTENTION: _flash_attention,
    Part.EFFICIENT_ATTENTION: _efficient_attention,
    Part.CUDNN_ATTENTION: _cudnn_attention,
    Part.FUSED_LAYERS: _fused_layers,
    Part.NF4: _nf4,
    Part.TRITON: _triton,
    Part.SHARED_PREFIXES: _shared_prefixes,
}
