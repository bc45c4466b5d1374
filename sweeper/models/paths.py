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
from sweeper.models.general.structure import by_structure
from sweeper.models.own_forward import OwnForward
from sweeper.models.stock import StockLoss


def choose_loss(
    model: PreTrainedModel,
    config: TrialConfig,
    device: Device,
    backend: Backend,
    longest: int,
    traced: bool,
) -> FusedLoss | GeneralLoss | StockLoss:
    if is_tested(model) and config.kernels != "none":
        return FusedLoss(model, config, device, backend)
    forward, where = OwnForward(model, config, device, backend), next(model.parameters()).device
    check = None if traced or is_tested(model) else Check(forward, config, where)
    if config.kernels == "none":
        return StockLoss(forward)
    compute = Compute.of(config, device)
    if check:
        parts = check.parts(compute, device, config.padding_free, longest)
    else:
        parts = by_structure(model)
        is_flat = parts.flat and config.padding_free
        parts = replace(parts, flat=is_flat, held_prefix=is_flat)
    return GeneralLoss(forward, parts, compute, device)
