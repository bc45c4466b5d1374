"""The optimizer steps for bf16 weights: each result is a neighbour, and on average it is exact."""

import pytest
import torch

from sweeper_kernels import load_ops
from sweeper_kernels.adamw import AdamWStep
from tests.jobs import needs
from tests.kernels.test_operations import DEVICE

COUNT = 20_003


@pytest.fixture(params=["triton", "torch"])
def ops(request, device):
    needs(device, precision="bf16")
    torch.manual_seed(0)
    return load_ops(request.param)


def filled(value, dtype=torch.bfloat16):
    return torch.full((COUNT,), value, dtype=dtype, device=DEVICE)


def assert_rounds(stored, exact):
    place = 2.0 ** (torch.tensor(abs(exact)).log2().floor().item() - 7)
    assert (stored.double() - exact).abs().max() < place
    assert stored.double().mean().item() == pytest.approx(exact, abs=4 * place / 2 / COUNT**0.5)


@pytest.mark.parametrize("start", [0.0234375, -1.5])
def test_an_update_far_below_the_last_place_is_kept_on_average(ops, start):
    weight, update = filled(start), filled(start / 2**11)
    ops.add_update_(weight, update, 1e-4, seed=1)
    assert_rounds(weight, start * (1 - 1e-4 + 2**-11))


@pytest.mark.parametrize("number", [1, 700])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_adamw_is_torchs_on_average(ops, number, dtype):
    start = dict(weight=0.0234375, grad=-0.125, mean=0.0625, square=0.25)
    exact = {name: torch.tensor([it], dtype=torch.float64) for name, it in start.items()}
    exact["weight"].grad = exact["grad"]
    reference = torch.optim.AdamW([exact["weight"]], 1e-4, weight_decay=5.0)
    reference.state[exact["weight"]] = dict(
        step=torch.tensor(number - 1.0), exp_avg=exact["mean"], exp_avg_sq=exact["square"]
    )
    reference.step()
    ours = {name: filled(it, dtype) for name, it in start.items()}
    ops.adamw_(**ours, step=AdamWStep.of(number, 1e-4, (0.9, 0.999), 1e-8, 5.0), seed=2)
    for name, stored in ours.items():
        assert_rounds(stored, exact[name].item())


def test_the_seed_alone_decides_the_rounding(ops):
    results = [filled(1.0) for _ in range(3)]
    for weight, seed in zip(results, (5, 5, 6), strict=True):
        ops.add_update_(weight, filled(2**-8), 0.0, seed)
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 0.0])
def test_what_is_not_finite_stays_so_and_zero_moves_nothing(ops, value):
    weight = torch.randn(COUNT, device=DEVICE).bfloat16()
    expected = weight + value
    ops.add_update_(weight, filled(value), 0.0, seed=0)
    torch.testing.assert_close(weight, expected, rtol=0, atol=0, equal_nan=True)
