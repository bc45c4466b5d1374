"""Each Triton kernel, forward and backward, against its PyTorch twin in fp32."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from sweeper.devices.device import Device
from sweeper.devices.parts import Part
from sweeper.proof.comparing import half_types, noise, require_close
from sweeper_kernels import load_ops
from sweeper_kernels.adamw import AdamWStep

# Widths that are no power of two bring out a wrong mask.
_ROWS = 3
_WIDTH = 200


def prove_kernels(device: Device) -> None:
    for dtype in (torch.float32, *half_types(device)):
        draw = partial(noise, device, dtype)
        rows = [draw(_ROWS, _WIDTH) for _ in range(3)]
        _compare("the norm", _norm, dtype, *rows, draw(_WIDTH))
        _compare("the gated unit", partial(_gated_unit, gelu=False), dtype, *rows)
        _compare("the gated unit", partial(_gated_unit, gelu=True), dtype, *rows)
        _compare("the rotation", _rotation, dtype, draw(_ROWS, 4, 16), draw(_ROWS, 2, 16))
        _compare("the loss", partial(_loss, softcap=0.0), dtype, rows[0])
        _compare("the loss", partial(_loss, softcap=3.0), dtype, rows[0])
        if dtype == torch.bfloat16:
            _compare("the optimizer's step", _optimizer_step, dtype, *rows)
        if Part.NF4 not in device.faults:
            _compare_nf4(draw(64, 256))


def _compare(
    what: str, run: Callable[..., list[Tensor]], dtype: torch.dtype, *inputs: Tensor
) -> None:
    """Most operations overwrite their arguments, so each side gets copies."""
    fast = run(load_ops("triton"), *(x.clone() for x in inputs))
    plain = run(load_ops("torch"), *(x.to(torch.float32, copy=True) for x in inputs))
    require_close(what, fast, plain, dtype)


def _norm(ops: ModuleType, x: Tensor, added: Tensor, grad: Tensor, gain: Tensor) -> list[Tensor]:
    gain.requires_grad_()
    with torch.no_grad():
        out, total = ops.rms_norm(x, gain, 1e-6, 1.0, x.dtype, added)
        return [out, total, *ops.rms_norm_backward_(grad, total, gain, 1e-6, 1.0, added), grad]


def _gated_unit(
    ops: ModuleType, gate: Tensor, up: Tensor, grad: Tensor, gelu: bool
) -> list[Tensor]:
    out = ops.glu(gate, up, gelu)
    ops.glu_backward_(grad, gate, up, gelu)
    return [out, gate, up, grad]


def _rotation(ops: ModuleType, q: Tensor, k: Tensor) -> list[Tensor]:
    angles = torch.arange(_ROWS * 8.0, device=q.device).view(_ROWS, 8)
    q_grad = q.clone()
    k_grad = k.clone()
    ops.rope_(q, k, angles.cos(), angles.sin())
    ops.rope_(q_grad, k_grad, angles.cos(), angles.sin(), backward=True)
    return [q, k, q_grad, k_grad]


def _loss(ops: ModuleType, logits: Tensor, softcap: float) -> list[Tensor]:
    targets = torch.tensor([0, _WIDTH // 2, _WIDTH - 1], device=logits.device)
    return [ops.cross_entropy_(logits, targets, softcap, 1.0), logits]


def _optimizer_step(ops: ModuleType, weight: Tensor, grad: Tensor, mean: Tensor) -> list[Tensor]:
    square = mean.square() + 1
    ops.adamw_(weight, grad, mean, square, AdamWStep(0.5, 0.5, 1.0, 1e-8, 0.1), 0)
    stepped = weight.clone()
    ops.add_update_(weight, grad, 0.1, 0)
    return [stepped, mean, square, weight]


def _compare_nf4(weight: Tensor) -> None:
    from bitsandbytes.functional import quantize_4bit

    packed, state = quantize_4bit(weight, compress_statistics=True, quant_type="nf4")
    fast = load_ops("triton").dequantize_nf4(packed, state, weight.dtype)
    plain = load_ops("torch").dequantize_nf4(packed, state, weight.dtype)
    require_close("the NF4 kernel", [fast], [plain], weight.dtype)
