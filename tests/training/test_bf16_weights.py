"""Full fine-tuning in bf16, at a rate whose updates are far below a weight's last place."""

import pytest
import torch

from sweeper.core.knobs import TrialConfig
from sweeper.devices.opening import backend_of
from sweeper.training.optimizers import build_optimizer
from tests.jobs import needs

OPTIMIZERS = [
    *("adamw", "adamw_foreach", "adamw_8bit", "adafactor"),
    pytest.param("paged_adamw_8bit", marks=pytest.mark.gpu),
]


def progress(device, optimizer, dtype, stock=False):
    """How far the weights get, on average, along a steady gradient and towards zero."""
    torch.manual_seed(0)
    place = backend_of(device).torch_device
    start = (0.5 + torch.rand(64, 128, device=place) / 2).bfloat16()
    sign = torch.randn(64, 128, device=place).sign()
    weight = torch.nn.Parameter(start.to(dtype, copy=True))
    config = TrialConfig("m", optimizer=optimizer, learning_rate=1e-4, weight_decay=1.0)
    stepper = build_optimizer([weight], config, device, stock)
    for _ in range(30):
        weight.grad = (sign + torch.randn_like(sign) / 4).to(dtype)
        stepper.step()
    moved = start.float() - weight.detach().float()
    return [(moved * sign).mean().item(), moved.mean().item()]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_moves_bf16_weights_as_far_as_fp32_ones(device, optimizer):
    needs(device, precision="bf16")
    expected = progress(device, optimizer, torch.float32)
    assert progress(device, optimizer, torch.bfloat16) == pytest.approx(expected, rel=0.07)
    assert progress(device, optimizer, torch.bfloat16, stock=True) == [0, 0]
