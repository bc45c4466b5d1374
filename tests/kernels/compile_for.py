"""Compile every kernel for the given GPUs, as the launchers call it, and print its stack use.

A script, because kernels that were defined for Triton's interpreter cannot be compiled.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from sweeper_kernels import triton_ops as ops

# hidden, intermediate, heads, key heads, head width, vocabulary, Gemma
SIZES = {
    "llama-3.1-8b": (4096, 14336, 32, 8, 128, 128256, False),
    "llama-2-70b": (8192, 28672, 64, 8, 128, 32000, False),
    "gemma-2-9b": (3584, 14336, 16, 8, 256, 256000, True),
}
POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.uint8: "*u8",
}


def launches(dtype, hidden, inner, heads, key_heads, width, vocabulary, gemma):
    def new(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="cpu")

    seen = []
    JITFunction.__getitem__ = lambda kernel, grid: lambda *a, **k: seen.append((kernel, a, k))
    x, wide, table = new(8, hidden), new(8, inner), new(256, dtype=torch.float32)
    ops.rms_norm(x, new(hidden), 1e-5, float(gemma), dtype, x)
    for trained in (False, True):
        ops.rms_norm_backward(x, x, new(hidden).requires_grad_(trained), 1e-5, float(gemma), x)
    angles = new(8, width // 2, dtype=torch.float32)
    ops.rope_(new(8, heads, width), new(8, key_heads, width), angles, angles)
    ops.glu(wide, wide, gemma)
    ops.glu_backward_(wide, wide, wide, gemma)
    ops.cross_entropy_(new(8, vocabulary), new(8, dtype=torch.int64), 30.0 * gemma, True)
    codes = new(8, dtype=torch.uint8)
    nested = SimpleNamespace(code=table, absmax=table, blocksize=256)
    state = dict(code=table, absmax=codes, offset=table, blocksize=64, shape=(inner, hidden))
    ops.dequantize_nf4(codes, SimpleNamespace(**state, state2=nested), dtype)
    return seen


def stack_bytes(arch, kernel, arguments, constants):
    options = {"num_warps": constants.pop("num_warps")}
    signature, aligned = dict.fromkeys(kernel.arg_names, "constexpr"), {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=False)):
        is_tensor = isinstance(value, torch.Tensor)
        scalar = "i32" if isinstance(value, int) else "fp32"
        signature[parameter.name] = POINTERS[value.dtype] if is_tensor else scalar
        if not parameter.do_not_specialize and (is_tensor or value % 16 == 0):
            aligned[(index,)] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "--dump-resource-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def main():
    report = []
    for arch in map(int, sys.argv[1:]):
        dtype = torch.bfloat16 if arch >= 80 else torch.float16
        for model in SIZES if arch in (80, 90) else ["llama-3.1-8b"]:
            for kernel, arguments, constants in launches(dtype, *SIZES[model]):
                name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
                report.append([arch, model, name, stack_bytes(arch, kernel, arguments, constants)])
    print(json.dumps(report))


if __name__ == "__main__":
    main()
