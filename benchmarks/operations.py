"""Each kernel, forward and backward, against its PyTorch twin and Liger's kernel."""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from statistics import median
from typing import Any

from benchmarks.workloads import now


def table(model: str) -> str:
    """On a CPU only PyTorch is timed, since the speed of Triton's interpreter means nothing."""
    import torch
    from transformers import AutoConfig

    from sweeper_kernels import load_ops

    on_gpu = torch.cuda.is_available()
    torch.set_default_device("cuda" if on_gpu else "cpu")
    tokens, config = (4096 if on_gpu else 128), AutoConfig.from_pretrained(model)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    inputs = _inputs(config, tokens, dtype)
    columns = {name: _ours(load_ops(name), **inputs) for name in ["triton", "torch"][not on_gpu :]}
    if on_gpu and find_spec("liger_kernel"):
        columns["liger"] = _liger(**inputs)
    lines = [
        f"\n| ms for {tokens} tokens | {' | '.join(columns)} |",
        "| --- " * (len(columns) + 1) + "|",
    ]
    for name in columns["torch"]:
        cells = [f"{_milliseconds(it[name]):.3f}" if name in it else "" for it in columns.values()]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _milliseconds(function: Callable[[], Any]) -> float:
    times = []
    for _ in range(6):
        start = now()
        for _ in range(5):
            function()
        times.append((now() - start) / 5)
    return median(times[1:]) * 1000


def _inputs(config: Any, tokens: int, dtype: Any) -> dict[str, Any]:
    import torch

    width = config.hidden_size // config.num_attention_heads
    shapes = dict(
        x=(tokens, config.hidden_size),
        gain=(config.hidden_size,),
        q=(tokens, config.num_attention_heads, width),
        k=(tokens, config.num_key_value_heads, width),
        gate=(tokens, config.intermediate_size),
        up=(tokens, config.intermediate_size),
        head=(config.vocab_size, config.hidden_size),
    )
    inputs = {name: torch.randn(shape, dtype=dtype) / 8 for name, shape in shapes.items()}
    angles = torch.randn(tokens, width // 2)
    return inputs | dict(cos=angles.cos(), sin=angles.sin(), targets=torch.randint(99, (tokens,)))


def _ours(ops: Any, **t: Any) -> dict[str, Callable[[], Any]]:
    from bitsandbytes.functional import quantize_4bit

    from sweeper_kernels.linear_cross_entropy import linear_cross_entropy

    x, gain, gate, up = t["x"], t["gain"], t["gate"], t["up"]
    weight = x.new_empty(gate.shape[1], x.shape[1]).normal_()
    packed = quantize_4bit(weight, quant_type="nf4", compress_statistics=True)

    def loss() -> None:
        hidden = x.detach().requires_grad_()
        linear_cross_entropy(ops, hidden, t["head"], t["targets"], 0.0, 1024).backward()

    return {
        "RMSNorm": lambda: ops.rms_norm_backward_(
            ops.rms_norm(x, gain, 1e-5, 0.0, x.dtype)[0], x, gain, 1e-5, 0.0
        ),
        "RoPE": lambda: [
            ops.rope_(t["q"], t["k"], t["cos"], t["sin"], back) for back in (False, True)
        ],
        "SwiGLU": lambda: ops.glu_backward_(ops.glu(gate, up, False), gate, up, False),
        "linear cross-entropy": loss,
        "NF4 to one MLP weight": lambda: ops.dequantize_nf4(*packed, x.dtype),
    }


def _liger(**t: Any) -> dict[str, Callable[[], Any]]:
    import torch
    from liger_kernel.transformers import functional as liger

    def both_ways(function: Any, *inputs: Any) -> Callable[[], Any]:
        def run() -> None:
            leaves = [it.detach().requires_grad_() for it in inputs]
            outputs = function(*leaves)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            torch.autograd.grad(outputs, leaves, [it.detach() for it in outputs])

        return run

    cos, sin = (t[name].repeat(1, 2)[None].to(t["x"].dtype) for name in ("cos", "sin"))
    q, k = (t[name][None].transpose(1, 2) for name in "qk")
    return {
        "RMSNorm": both_ways(lambda x: liger.liger_rms_norm(x, t["gain"], 1e-5), t["x"]),
        "RoPE": both_ways(lambda q, k: liger.liger_rope(q, k, cos, sin), q, k),
        "SwiGLU": both_ways(liger.liger_swiglu, t["gate"], t["up"]),
        "linear cross-entropy": both_ways(
            lambda x: liger.liger_fused_linear_cross_entropy(x, t["head"], t["targets"]), t["x"]
        ),
    }


if __name__ == "__main__":
    print(table(sys.argv[1]))
