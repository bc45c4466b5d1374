"""What a CPU can do."""

import os

import psutil

from sweeper.devices.device import Device


class Cpu(Device):
    type = "cpu"
    slot_name = "cores"
    logits_chunk_bytes = 48 * 2**20
    emulates_bf16 = True
    compiles_shapes = True


def cores() -> int:
    """Those that this process may run on."""
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
