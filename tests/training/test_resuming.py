"""A checkpoint of each optimizer, loaded into a new trainer."""

from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.training.test_against_stock import our_trainer
from tests.training.test_bf16_weights import OPTIMIZERS


def full_trainer(folder, device, **knobs):
    return our_trainer(folder, device, method="full", **knobs)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("precision", ["bf16", "fp16-mixed"])
def test_a_resumed_training_takes_the_same_step(tiny_model, device, tmp_path, optimizer, precision):
    first, second = (
        full_trainer(tiny_model(), device, optimizer=optimizer, precision=precision)
        for _ in range(2)
    )
    first.step(tiny.examples(2), 1e-3)
    first.parallelism.save(first, tmp_path)
    second.parallelism.load(second, tmp_path)
    for each in (first, second):
        each.step(tiny.examples(2, seed=1), 1e-3)
    tolerance = 2e-3 if device.accelerator else 0  # A GPU sums gradients in no fixed order.
    torch.testing.assert_close(second.parameters, first.parameters, rtol=0, atol=tolerance)


def test_a_checkpoint_of_the_stock_optimizer_goes_on_with_rounding(tiny_model, device, tmp_path):
    old, new = (full_trainer(tiny_model(), device, precision="bf16") for _ in range(2))
    old._stock_optimizer = True
    old.reset()
    old.step(tiny.examples(2), 1e-3)
    old.parallelism.save(old, tmp_path)
    new.parallelism.load(new, tmp_path)
    saved, loaded = (it.optimizer.state[it.parameters[0]] for it in (old, new))
    assert loaded["step"] == 1
    assert torch.equal(loaded["exp_avg_sq"], saved["exp_avg_sq"])


@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit"])
def test_loading_copies_no_part_of_the_file_into_the_hosts_memory(
    tiny_model, device, tmp_path, optimizer
):
    """Every large tensor that is copied to its place comes straight from the mapped file."""
    first, second = (full_trainer(tiny_model(), device, optimizer=optimizer) for _ in range(2))
    first.step(tiny.examples(2), 1e-3)
    first.parallelism.save(first, tmp_path)
    from_file = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.copy_ and args[1].any():
                lines = Path("/proc/self/maps").read_text().splitlines()
                spans = [it.split()[0].split("-") for it in lines if it.endswith("state.pt")]
                address = args[1].data_ptr()
                from_file.append(any(int(a, 16) <= address < int(b, 16) for a, b in spans))
            return func(*args, **(kwargs or {}))

    second.create_optimizer_state()
    second.create_optimizer_state = lambda: None
    with Watch():
        second.parallelism.load(second, tmp_path)
    assert len(from_file) > 2 * len(second.parameters)
    assert all(from_file)
