"""What the sharding libraries are told about the pick's precision."""

import pytest

from sweeper.training.parallel import sharded
from sweeper.training.parallel.processes import ProcessGroup
from tests.training.test_against_stock import our_trainer


@pytest.fixture
def shard(tiny_model, device, monkeypatch):
    """With the real accelerate, set up for FSDP, short of the wrapping that needs a GPU."""
    from accelerate.state import AcceleratorState

    def shard(precision, launched_with="no"):
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launched_with)
        monkeypatch.setattr(sharded.Accelerator, "prepare", lambda _, *parts: parts)
        monkeypatch.setattr(AcceleratorState, "fsdp_plugin", type("", (), {"fsdp_version": 2}), 0)
        trainer, warnings = (
            our_trainer(tiny_model(), device, method="full", precision=precision, kernels="none"),
            [],
        )
        parallelism = sharded.Sharded(ProcessGroup.join(trainer.backend), warnings.append)
        parallelism.attach(trainer)
        return parallelism, trainer, warnings

    AcceleratorState._reset_state(reset_partial_state=True)  # Tests of TRL leave theirs.
    yield shard
    AcceleratorState._reset_state(reset_partial_state=True)


def test_an_fp16_pick_is_scaled_whatever_the_launcher_was_told(shard):
    engine, trainer, _ = shard("fp16-mixed")
    assert engine._accelerator.mixed_precision == "fp16"
    assert engine._accelerator.scaler_handler.init_scale == trainer.scaler.get_scale()


@pytest.mark.parametrize(("launched_with", "warned"), [("no", True), ("bf16", False)])
def test_bf16_weights_with_no_fp32_copies_get_a_warning(shard, launched_with, warned):
    *_, warnings = shard("bf16", launched_with)
    assert any("round small updates away" in it for it in warnings) == warned
