"""Describe a device that need not be in this machine."""

from collections.abc import Mapping
from typing import Any

from sweeper.devices.cpu.description import Cpu
from sweeper.devices.cuda.description import CudaGpu
from sweeper.devices.device import Device
from sweeper.devices.rocm.description import RocmGpu

AUTO = "auto"  # as `device.type`: a GPU if the machine has one
HOST = Cpu.type  # for a worker that only reads data or traces memory
GPU = CudaGpu.type
AMD_GPU = RocmGpu.type
_GPUS = {GPU: CudaGpu, AMD_GPU: RocmGpu}


def stored_device(stored: Mapping[str, Any]) -> Device:
    """The device of a study, from `Device.stored`."""
    if kind := _GPUS.get(stored["type"]):
        return kind.of(stored["name"], stored["total_bytes"], stored["capability"])
    return Cpu(stored["name"], stored["total_bytes"], stored["total_bytes"])


def planned_gpu(memory_bytes: int, capability: float | None) -> Device:
    """The GPU that a space describes. With no capability it is an Ampere card."""
    capability = capability or 8.0
    return CudaGpu.of(f"a GPU of capability {capability:.1f}", memory_bytes, capability)
