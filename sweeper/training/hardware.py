"""Learn what this process's device can do, and set the process up for it.

Nothing here imports transformers or Triton early, as Triton reads its settings when imported.
"""

import ctypes
import logging
import os
import platform
import shutil
import subprocess
from importlib import metadata, util
from pathlib import Path

import psutil
import torch

from sweeper.errors import InputError
from sweeper.trial import Device

_LIBRARIES = ("sweeper", "torch", "transformers", "peft", "accelerate", "bitsandbytes", "triton")


def open_device(wanted: str) -> Device:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise InputError(
            f"device.type is cuda, but torch {torch.__version__} sees no GPU. "
            "Install a CUDA build of torch, or use `device.type: cpu`."
        )
    return _open_cuda() if wanted != "cpu" and torch.cuda.is_available() else _open_cpu()


def _open_cuda() -> Device:
    # cuDNN plans its attention anew for each length, so it is used only for shapes that recur.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # int8 would log a line for every product of every step.
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
    major, minor = torch.cuda.get_device_capability()
    fault = _triton_fault()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return Device(
        type="cuda",
        name=torch.cuda.get_device_name(),
        total_bytes=total,
        # Libraries load their kernels as they are first used, outside torch's allocator.
        free_bytes=max(free // 2, free - 256 * 2**20),
        capability=major + minor / 10,
        visible=torch.cuda.device_count(),
        native_bf16=major >= 8,
        triton_fault=fault,
        versions=_versions() | {"cuda": str(torch.version.cuda), "driver": _driver()},
    )


def _open_cpu() -> Device:
    os.environ["TRITON_INTERPRET"] = "1"
    _keep_freed_memory()
    memory = psutil.virtual_memory()
    return Device(
        type="cpu",
        name=f"{_processor()} ({torch.get_num_threads()} threads)",
        total_bytes=memory.total,
        free_bytes=memory.available,
        native_bf16=torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported(),
        triton_fault=None if util.find_spec("triton") else "Triton is not installed",
        versions=_versions(),
    )


def _driver() -> str:
    if not shutil.which("nvidia-smi"):
        return "unknown"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.split("\n")[0] or "unknown"


def _triton_fault() -> str | None:
    try:
        from sweeper_kernels.triton_ops import glu

        x = torch.ones(1, 16, device="cuda")
        glu(x, x, gelu=False).cpu()
    except Exception as error:  # noqa: BLE001 - whatever stops one kernel rules Triton out
        return f"{type(error).__name__}: {error}".split("\n")[0]
    return None


def _keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the system, only to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**28)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def _versions() -> dict[str, str]:
    found = {name: list(metadata.distributions(name=name)) for name in _LIBRARIES}
    versions = {name: copies[0].version for name, copies in found.items() if copies}
    return versions | {"python": platform.python_version()}
