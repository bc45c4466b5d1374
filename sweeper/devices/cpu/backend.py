"""Act on the CPU."""

import ctypes
import os
import platform
from collections.abc import Iterable
from importlib import util
from pathlib import Path

import torch
from torch import Tensor

from sweeper.core.internals import cpu_has_bf16
from sweeper.core.outcomes import OutOfMemory, Phase
from sweeper.devices.cpu.description import Cpu, cores
from sweeper.devices.cpu.memory import total_and_free_bytes
from sweeper.devices.device import Device
from sweeper.devices.parts import Part
from sweeper.devices.storage_meter import StorageMeter


class CpuBackend:
    torch_device = "cpu"

    def open(self) -> Cpu:
        os.environ["TRITON_INTERPRET"] = "1"
        _keep_freed_memory()
        total_bytes, free_bytes = total_and_free_bytes()
        return Cpu(
            name=f"{_processor()} ({torch.get_num_threads()} threads)",
            total_bytes=total_bytes,
            free_bytes=free_bytes,
            slots=cores(),
            native_bf16=cpu_has_bf16(),
            onednn_products=_onednn_is_faster(),
            faults={} if util.find_spec("triton") else {Part.TRITON: "Triton is not installed"},
        )

    def slot(self) -> int:
        return 0

    def use_proven_parts(self, device: Device) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def random_state(self) -> Tensor:
        return torch.get_rng_state()

    def set_random_state(self, state: Tensor) -> None:
        torch.set_rng_state(state)

    def limit_memory(self, limit_bytes: int) -> None:
        pass

    def meter(self, resident: Iterable[Tensor], limit_bytes: float) -> StorageMeter:
        return StorageMeter(resident, limit_bytes)

    def held_bytes(self) -> int:
        return 0

    def reserved_bytes(self) -> int | None:
        return None

    def release(self) -> None:
        pass

    def diagnose(self, message: str, phase: Phase, limit_bytes: int) -> OutOfMemory | None:
        return None

    def pin(self, tensor: Tensor) -> Tensor:
        return tensor

    def host_buffer(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype)

    def start_copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def finish_copies(self) -> None:
        pass


def _keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the system, only to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**28)


def _onednn_is_faster() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and "AMD" in _processor() and torch.backends.mkldnn.is_available()


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()
