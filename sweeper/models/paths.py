"""Which of the three paths computes a model's loss."""

from dataclasses import replace

from transformers import PreTrainedModel

from sweeper.core.knobs import TrialConfig
from sweeper.devices.backend import Backend
from sweeper.devices.device import Device
from sweeper.models.architectures import is_tested
from sweeper.models.fused.compute import Compute
from sweeper.models.fused.model import FusedLoss
from sweeper.models.general.check import Check
from sweeper.models.general.loss import GeneralLoss
from sweeper.models.general.structure import Parts, by_structure
from sweeper.models.own_forward import OwnForward
from sweeper.models.stock import StockLoss

PathLoss = FusedLoss | GeneralLoss | StockLoss


class Paths:
    """Of one model. What a check finds of an execution is kept, as a training may return to it."""

    def __init__(
        self, model: PreTrainedModel, device: Device, backend: Backend, longest: int, traced: bool
    ) -> None:
        self._model = model
        self._device = device
        self._backend = backend
        self._longest = longest
        self._needs_check = not (traced or is_tested(model))
        self._checked: dict[TrialConfig, Parts] = {}

    def loss(self, config: TrialConfig) -> PathLoss:
        if is_tested(self._model) and config.kernels != "none":
            return FusedLoss(self._model, config, self._device, self._backend)
        forward = OwnForward(self._model, config, self._device, self._backend)
        any_batch = replace(config, batch_size=1, batch_tokens="none")
        if any_batch not in self._checked:
            self._checked[any_batch] = self._parts(forward, config)
        if config.kernels == "none":
            return StockLoss(forward)
        compute = Compute.of(config, self._device)
        return GeneralLoss(forward, self._checked[any_batch], compute, self._device)

    def _parts(self, forward: OwnForward, config: TrialConfig) -> Parts:
        where = next(self._model.parameters()).device
        check = Check(forward, config, where) if self._needs_check else None
        if config.kernels == "none":
            return Parts()
        if check:
            compute = Compute.of(config, self._device)
            return check.parts(compute, self._device, config.padding_free, self._longest)
        parts = by_structure(self._model)
        is_flat = parts.flat and config.padding_free
        return replace(parts, flat=is_flat, held_prefix=is_flat)
