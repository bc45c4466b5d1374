"""Common NVIDIA cards, from their makers' data sheets, for planning one that is not here."""

from dataclasses import dataclass, replace

from sweeper.core.errors import suggest
from sweeper.devices.cuda.description import CudaGpu
from sweeper.devices.device import Device, Rates

# What kernels reach of a data sheet's figures, and what the host takes to launch one from Python.
_PRODUCT_SHARE, _BANDWIDTH_SHARE, _LAUNCH_SECONDS = 0.75, 0.8, 15e-6
# At its cap of 70 W a T4 sustains about 24 of its 65 TFLOP/s (NVIDIA's developer forum, thread
# 264462). An L4, at 72 W, is assumed to fare the same.
_POWER_CAPPED = 24 / 65
_CONTEXT_GIB = 0.6  # which CUDA itself takes


@dataclass(frozen=True)
class Card:
    gibibytes: float  # that the driver offers
    capability: float
    half_teraflops: float  # dense, summed in fp32
    fp32_teraflops: float
    gigabytes_per_second: float
    sustained_fraction: float = _PRODUCT_SHARE  # of `half_teraflops`, in a long training


CARDS = {
    "t4": Card(14.7, 7.5, 65, 8.1, 320, _POWER_CAPPED),
    "v100-16gb": Card(15.7, 7.0, 125, 15.7, 900),
    "v100-32gb": Card(31.7, 7.0, 125, 15.7, 900),
    "rtx-3060": Card(11.7, 8.6, 25.5, 12.7, 360),
    "rtx-3090": Card(23.6, 8.6, 71, 35.6, 936),
    "rtx-4090": Card(23.6, 8.9, 165, 82.6, 1008),
    "rtx-5090": Card(31.3, 12.0, 209, 104.8, 1792),
    "l4": Card(22.0, 8.9, 121, 30.3, 300, _POWER_CAPPED),
    "l40s": Card(44.4, 8.9, 362, 91.6, 864),
    "a100-40gb": Card(39.4, 8.0, 312, 19.5, 1555),
    "a100-80gb": Card(79.1, 8.0, 312, 19.5, 2039),
    "h100": Card(79.1, 9.0, 989, 67, 3350),
    "h200": Card(139.7, 9.0, 989, 67, 4800),
}


def card_name(written: str) -> str:
    """Raises a ValueError that completes "<setting> ..."."""
    plain = {name.replace("-", ""): name for name in CARDS}
    if found := plain.get("".join(filter(str.isalnum, written.lower()))):
        return found
    raise ValueError(f"cannot be {written!r}. {suggest(written, CARDS)}")


def known_gpu(name: str) -> tuple[Device, Rates]:
    card = CARDS[name]
    device = CudaGpu.of(name, int(card.gibibytes * 2**30), card.capability)
    rates = Rates(
        half_flops=card.half_teraflops * 1e12 * card.sustained_fraction,
        fp32_flops=card.fp32_teraflops * 1e12 * _PRODUCT_SHARE,
        bytes_per_second=card.gigabytes_per_second * 1e9 * _BANDWIDTH_SHARE,
        launch_seconds=_LAUNCH_SECONDS,
    )
    return replace(device, free_bytes=device.total_bytes - int(_CONTEXT_GIB * 2**30)), rates
