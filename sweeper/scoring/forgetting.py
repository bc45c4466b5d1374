"""How much a training raises the loss on general rows."""

import json
from pathlib import Path

from sweeper.core.intervals import Interval, Ratio
from sweeper.core.measures import FORGETTING
from sweeper.core.models import ModelSource
from sweeper.data.cache import cached, name_for
from sweeper.data.example import digest_of
from sweeper.data.sampled import Sample
from sweeper.training.trainer import Trainer


class ForgettingMeter:
    """Make one before the trainer's first step. It starts from that very base, quantized or not."""

    def __init__(self, trainer: Trainer, sample: Sample, source: ModelSource) -> None:
        self._trainer = trainer
        self._rows = sample.general.scored
        self._within = sample.longest if sample.general.is_built_in else []
        config = trainer.config
        model = source.revision, source.adapter_digest, source.new_tokens, trainer.device.name
        arithmetic = config.quantization, config.precision, config.lora_init
        name = name_for("untrained", *model, *arithmetic, digest_of(self._rows))

        def write(path: Path) -> None:
            path.write_text(json.dumps(self._losses()))

        self._untrained = json.loads(cached(f"{name}.json", write).read_text())

    def measure(self) -> Interval | None:
        if not self._rows:
            return None
        each = zip(self._losses(), self._untrained, self._rows, strict=True)
        rises = ((after - before, row.n_trained) for after, before, row in each)
        return Ratio(rises).difference(FORGETTING)

    def _losses(self) -> list[float]:
        return self._trainer.losses(self._rows, self._within)
