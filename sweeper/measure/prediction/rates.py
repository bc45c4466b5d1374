"""Measure this device's rates, on work that has nothing to do with any model."""

import time
from collections.abc import Callable
from statistics import median

import torch

from sweeper.devices.backend import Backend
from sweeper.devices.device import Device, Rates
from sweeper_kernels.products import onednn_product

_REPEATS = 9
_PYTHON_AROUND = 2  # In a model, the Python around an operation takes as long as its launch.


def measure_rates(device: Device, backend: Backend) -> Rates:
    where, size = backend.torch_device, 4096 if device.accelerator else 1024

    def seconds(work: Callable[[], object]) -> float:
        taken = []
        for _ in range(_REPEATS):
            start = time.perf_counter()
            work()
            backend.synchronize()
            taken.append(time.perf_counter() - start)
        return median(taken)

    def flops(dtype: torch.dtype) -> float:
        a, b = torch.randn(2, size, size, device=where, dtype=dtype)
        multiply = onednn_product if device.onednn_products and dtype == torch.float32 else torch.mm
        return 2 * size**3 / seconds(lambda: multiply(a, b.T))

    fp32 = flops(torch.float32)
    has_halves = device.native_bf16 or device.native_fp16
    half = (
        flops(torch.bfloat16 if device.native_bf16 else torch.float16) if has_halves else fp32 / 10
    )
    large, small = torch.ones(2, 4 * size**2, device=where), torch.ones(8, 8, device=where)
    bandwidth = 3 * large[0].nbytes / seconds(lambda: large[0] + large[1])
    launch = seconds(lambda: [small @ small for _ in range(200)]) / 200
    return Rates(half, fp32, bandwidth, _PYTHON_AROUND * launch, not device.accelerator)
