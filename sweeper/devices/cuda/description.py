"""What each generation of NVIDIA GPU can do."""

import os
from typing import Any

from sweeper.devices.device import Device
from sweeper.devices.parts import Part

_AMPERE, _HOPPER = 8.0, 9.0


class CudaGpu(Device):
    type = "cuda"
    slot_name = "GPUs"
    logits_chunk_bytes = 256 * 2**20
    accelerator = True
    own_memory = True
    counts_memory = True
    compiles_triton = True
    native_fp16 = True
    int8_products = True
    fused_dropout = True
    runs_fsdp = True

    @classmethod
    def of(cls, name: str, total_bytes: int, capability: float) -> "CudaGpu":
        """An empty card of that generation, on which everything works."""
        return cls(name, total_bytes, total_bytes, capability, native_bf16=capability >= _AMPERE)

    @property
    def widening_products(self) -> bool:
        return Part.WIDENING_PRODUCTS not in self.faults

    @property
    def efficient_attention(self) -> bool:
        return Part.EFFICIENT_ATTENTION not in self.faults

    @property
    def flash_attention(self) -> bool:
        return self.capability >= _AMPERE and Part.FLASH_ATTENTION not in self.faults

    @property
    def cudnn_attention(self) -> bool:
        is_proved = self.flash_attention and Part.CUDNN_ATTENTION not in self.faults
        return self.capability == _HOPPER and is_proved

    @property
    def library_bytes(self) -> int:
        """torch gives cuBLAS one workspace for the forward thread and one for the backward one."""
        return 2 * (32 * 2**20 if self.capability >= _HOPPER else 8 * 2**20 + 128 * 2**10)

    def operator_bytes(self, operator: str, arguments: Any) -> int:
        if "attention" in operator and "backward" in operator:
            q, k = arguments[1], arguments[2]
            # The queries' gradient in fp32, and a gradient of keys and values for every query head.
            return q.numel() * 4 + (2 * q.nbytes if k.numel() < q.numel() else 0)
        if operator.startswith("int8_scaled_mm"):
            return arguments[0].shape[0] * arguments[1].shape[0] * 4  # the product in int32
        if operator.startswith("gemm_4bit"):
            return arguments[1].numel() * 2 * arguments[0].itemsize  # the dequantized weight
        if operator.startswith("_grouped_mm") and self.capability < _AMPERE:
            # There transformers makes a gradient for a stack of experts even if it is frozen.
            return arguments[1].nbytes if arguments[1].ndim == 3 else 0
        return 0

    def worker_environment(self, slot: int) -> dict[str, str]:
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        return {"CUDA_VISIBLE_DEVICES": listed.split(",")[slot] if listed else str(slot)}
