"""A worker's state between trials: the device, its yardstick, and the one base model on it."""

import gc
import sys

from transformers import PreTrainedModel

from sweeper.core.knobs import TrialConfig
from sweeper.core.models import ModelSource
from sweeper.devices.device import Device
from sweeper.devices.opening import backend_of
from sweeper.measure.yardstick import Yardstick
from sweeper.models.adapters import alters_base
from sweeper.models.loading import load_base
from sweeper.models.precision import weight_dtype

_BNB = "bitsandbytes.functional"


class BaseCache:
    """Loads a base only when the next trial needs another."""

    def __init__(self, device: Device) -> None:
        self.device, self.backend = device, backend_of(device)
        self.yardstick = None if device.accelerator else Yardstick()
        self._base: PreTrainedModel | None = None
        self._key: object = None
        self._idle_bytes = self._base_bytes = self.backend.held_bytes()

    def base(self, source: ModelSource, config: TrialConfig) -> PreTrainedModel:
        dtype = weight_dtype(config.precision)
        # bitsandbytes rounds a layer's bias to the compute type for good.
        key = (
            source,
            config.quantization,
            dtype if config.quantization == "none" else config.precision,
        )
        if key != self._key:
            self.drop()
            self._base = load_base(source, config.quantization, dtype, self.backend.torch_device)
            self._key = key
            self._release()
            self._base_bytes = self.backend.held_bytes()
        base = self._base
        if alters_base(config):
            self._base = self._key = None
        return base

    def drop(self) -> None:
        self._base = self._key = None
        self.tidy()

    def tidy(self) -> bool:
        """Free what a trial left. False if memory stays taken, which would skew the next one."""
        self._release()
        # Paged optimizer state is never freed while the process lives.
        if (bnb := sys.modules.get(_BNB)) and bnb.GlobalPageManager.get_instance().paged_tensors:
            return False
        return self.backend.held_bytes() <= (self._base_bytes if self._key else self._idle_bytes)

    def _release(self) -> None:
        if bnb := sys.modules.get(_BNB):
            bnb.name2qmap.clear()  # a table that quantizing leaves on the device
        gc.collect()
        self.backend.release()
