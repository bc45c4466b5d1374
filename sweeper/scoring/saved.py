"""Score a folder that `train` wrote, by the weights that are really in it."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from transformers import PreTrainedModel

from sweeper.core.files import Json
from sweeper.core.knobs import TrialConfig
from sweeper.core.models import ModelSource, holds_adapter
from sweeper.devices.device import Device
from sweeper.devices.opening import backend_of
from sweeper.models.adapters import make_trainable
from sweeper.models.loading import load_base
from sweeper.models.precision import weight_dtype
from sweeper.scoring.passes import Scoring
from sweeper.training.trainer import Trainer


def score_saved(
    scoring: Scoring,
    folder: Path,
    source: ModelSource,
    config: TrialConfig,
    device: Device,
    with_untrained: bool,
) -> Json:
    """It runs on the training's own kernels, so it fits wherever the training did."""
    config = replace(config, lora_init="default")  # A new adapter then changes nothing.
    dtype = weight_dtype(config.precision)
    where = backend_of(device).torch_device

    @cache
    def base() -> PreTrainedModel:
        return load_base(source, config.quantization, dtype, where)

    def trainer(model: PreTrainedModel, settings: TrialConfig = config) -> Trainer:
        return scoring.trainer(model, settings, device, source)

    def untrained() -> Trainer:
        model = make_trainable(base(), config, 0, source)
        if not holds_adapter(folder):
            base.cache_clear()
        return trainer(model)

    def trained() -> Trainer:
        if holds_adapter(folder):
            return trainer(make_trainable(base(), config, 0, saved=folder))
        whole = ModelSource(str(folder), str(folder), None, source.trust_remote_code)
        plain = replace(config, quantization="none")
        return trainer(make_trainable(load_base(whole, "none", dtype, where), plain, 0), plain)

    return scoring.run(untrained if with_untrained or config.is_for_pairs else None, trained)
