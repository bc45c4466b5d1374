"""A worker's state between trials: the device, and the one base model that is on it."""

import gc
import sys
from typing import Any

import torch

from sweeper.knobs import TrialConfig
from sweeper.training.adapters import alters_base
from sweeper.training.loading import load_base
from sweeper.training.meter import cuda_bytes
from sweeper.training.precision import weight_dtype
from sweeper.trial import Device, ModelSource

_BNB = "bitsandbytes.functional"


class BaseCache:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._base: Any = None
        self._key: object = None
        self._idle_bytes = self._base_bytes = self._used_bytes()

    def base(self, source: ModelSource, config: TrialConfig) -> Any:
        dtype = weight_dtype(config.precision)
        # bitsandbytes rounds a layer's bias to the compute type for good.
        key = (
            source,
            config.quantization,
            dtype if config.quantization == "none" else config.precision,
        )
        if key != self._key:
            self._base = self._key = None
            self.tidy()
            self._base = load_base(source, config.quantization, dtype, self.device.type)
            self._key = key
            self._release()
            self._base_bytes = self._used_bytes()
        base = self._base
        if alters_base(config):
            self._base = self._key = None
        return base

    def tidy(self) -> bool:
        """Free what a trial left. False if memory stays taken, which would skew the next one."""
        self._release()
        # Paged optimizer state is never freed while the process lives.
        if (bnb := sys.modules.get(_BNB)) and bnb.GlobalPageManager.get_instance().paged_tensors:
            return False
        return self._used_bytes() <= (self._base_bytes if self._key else self._idle_bytes)

    def _release(self) -> None:
        if bnb := sys.modules.get(_BNB):
            bnb.name2qmap.clear()  # a table that quantizing leaves on the device
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()

    def _used_bytes(self) -> int:
        # The CPU's meter counts only a trial's own tensors, so leftovers cannot skew it.
        return cuda_bytes("current") if self.device.type == "cuda" else 0
