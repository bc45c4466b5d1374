"""Count the launches of one layer on fake tensors, for a test and for `benchmarks.launches`."""

import tempfile
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch._subclasses import FakeTensorMode
from transformers import AutoConfig

from sweeper.core.internals import real_paths_for_fake_tensors
from sweeper.core.models import ModelSource
from sweeper.data.example import Example
from sweeper.devices.kinds import planned_gpu
from sweeper.measure.prediction.fake_model import fake_model
from sweeper.measure.prediction.tracer import Tracer, TracingBackend
from sweeper.models.examining import examine
from sweeper.models.loading import skeleton
from sweeper.spec.rules import Rules
from sweeper.training.trainer import Trainer
from sweeper_kernels.triton_ops import cross_entropy, gated_unit, nf4, norm, rope
from tests.shapes import SHAPES

_NO_LAUNCH = ("empty", "new_empty", "_unsafe_view", "device", "detach", "lift_fresh")


class _Counter(Tracer):
    launches = 0

    def count_launch(self, *_: Any, **__: Any) -> None:
        self.launches += 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.launches += not (func.is_view or func.__name__.startswith(_NO_LAUNCH))
        return super().__torch_dispatch__(func, types, args, kwargs)


def per_layer(**knobs: Any) -> int:
    """For Llama-3.1-8B with LoRA on every layer, in a batch that adds to earlier gradients."""
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(**SHAPES["8b"]).save_pretrained(folder)
        source = ModelSource("8b", folder)
        return _launches(source, 3, knobs) - _launches(source, 2, knobs)


def _launches(source: ModelSource, depth: int, knobs: dict[str, Any]) -> int:
    device, mode = planned_gpu(80 * 2**30, 8.0), FakeTensorMode(allow_non_fake_inputs=True)
    config = Rules(device, {source.name: examine(source)}).resolve({"model": source.name} | knobs)
    assert config is not None
    model = fake_model(skeleton(source, torch.float32), source, depth, config, mode, type(device))
    trainer = Trainer(model, config, device, 512, backend=TracingBackend())
    counter, rows = _Counter(trainer), [Example(np.zeros(64, np.int32), np.arange(64) > 0)] * 2
    with mode, counter, ExitStack() as stack:
        stack.enter_context(real_paths_for_fake_tensors())
        for module in (cross_entropy, gated_unit, nf4, norm, rope):
            stack.enter_context(patch.object(module, "launch", counter.count_launch))
        (batch,) = trainer.micro_batches(rows)
        trainer.accumulate(batch, batch.n_trained)
        counter.launches = 0
        trainer.accumulate(batch, batch.n_trained)
    return counter.launches
