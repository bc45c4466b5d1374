"""Put the launchers through Triton's real JIT for the given GPUs, and report on each kernel.

A stub driver names the target, and a launch stops after compiling. So arguments are bound and
specialised as on a card. A script, because kernels that were defined for the interpreter cannot
be compiled.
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
from triton.runtime.jit import JITFunction

from sweeper_kernels import triton_ops as ops
from sweeper_kernels.adamw import AdamWStep

# hidden, intermediate, heads, key heads, head width, vocabulary, Gemma
SIZES = {
    "llama-3.1-8b": (4096, 14336, 32, 8, 128, 128256, False),
    "llama-2-70b": (8192, 28672, 64, 8, 128, 32000, False),
    "gemma-2-9b": (3584, 14336, 16, 8, 256, 256000, True),
}


def step(tokens, dtype, hidden, inner, heads, key_heads, width, vocabulary, gemma):
    def new(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    x, (gate, up) = new(tokens, hidden), new(2, tokens, inner)
    ops.rms_norm(x, new(hidden), 1e-5, float(gemma), dtype, x)
    for trained in (False, True):
        ops.rms_norm_backward_(x, x, new(hidden).requires_grad_(trained), 1e-5, float(gemma), x)
    angles = new(tokens, width // 2, dtype=torch.float32)
    ops.rope_(new(tokens, heads, width), new(tokens, key_heads, width), angles, angles)
    ops.glu(gate, up, gemma)
    ops.glu_backward_(gate, gate, up, gemma)
    targets = new(2 * tokens, dtype=torch.int64)[tokens:]
    ops.cross_entropy_(new(tokens, vocabulary), targets, 30.0 * gemma, 1.0)
    codes, table = new(8, dtype=torch.uint8), new(256, dtype=torch.float32)
    nested = SimpleNamespace(code=table, absmax=table, blocksize=256)
    state = dict(code=table, absmax=codes, offset=table, blocksize=64, shape=(inner, hidden))
    ops.dequantize_nf4(codes, SimpleNamespace(**state, state2=nested), dtype)
    if dtype == torch.bfloat16:
        ops.adamw_(x, x, x, x, AdamWStep.of(tokens, 1e-5, (0.9, 0.999), 1e-8, 0), seed=tokens)
        ops.add_update_(x, x, 0, seed=tokens)


def compiled_by(arch, tokens, sizes):
    """The kernels that a step launches, by their hash."""
    driver = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(driver)
    found = {}

    def launcher(kernel, grid):
        def launch(*arguments, **constants):
            compiled = kernel.run(*arguments, grid=grid, warmup=True, **constants)
            name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
            found[compiled.hash] = name, compiled

        return launch

    JITFunction.__getitem__ = launcher
    step(tokens, torch.bfloat16 if arch >= 80 else torch.float16, *sizes)
    return found


def stack_bytes(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "--dump-resource-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def main():
    report = []
    for arch in map(int, sys.argv[1:]):
        for model in SIZES if arch == 90 else ["llama-3.1-8b"]:
            first = compiled_by(arch, 37, SIZES[model])
            later = {key for n in (1, 16, 250) for key in compiled_by(arch, n, SIZES[model])}
            for name, compiled in first.values():
                loads = re.findall(r"ld\.global(?:\.v\d)?\.[bu](\d+)", compiled.asm["ptx"])
                row = dict(arch=arch, model=model, kernel=name, stack=stack_bytes(compiled))
                row |= dict(byte_loads=loads.count("8"), recompiles=len(later - set(first)))
                report.append(row)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
