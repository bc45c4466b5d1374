"""What an AMD GPU may be able to do. The start-up proof decides which of it is used."""

import os

from sweeper.devices.cuda.description import CudaGpu
from sweeper.devices.parts import Part


class RocmGpu(CudaGpu):
    """Its `capability` is its architecture's number: 9.4 for gfx942, and 10.3 for gfx1030."""

    type = "rocm"

    @classmethod
    def of(cls, name: str, total_bytes: int, capability: float) -> "RocmGpu":
        native_bf16 = _has_matrix_cores(capability)
        return cls(name, total_bytes, total_bytes, capability, native_bf16=native_bf16)

    @property
    def flash_attention(self) -> bool:
        return _has_matrix_cores(self.capability) and Part.FLASH_ATTENTION not in self.faults

    @property
    def cudnn_attention(self) -> bool:
        return False

    def worker_environment(self, slot: int) -> dict[str, str]:
        listed = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
        card = listed.split(",")[slot] if listed else str(slot)
        return {"HIP_VISIBLE_DEVICES": card, "CUDA_VISIBLE_DEVICES": card}


def _has_matrix_cores(capability: float) -> bool:
    """CDNA 3 (gfx94x) and later have them, and so do RDNA 3 (gfx11xx) and later.

    The MI200 has them too, but shares the number 9.0 with Vega, which does not.
    """
    return 9.4 <= capability < 10 or capability >= 11
