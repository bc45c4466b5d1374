"""Optimizers for bf16 weights.

bf16 has eight significant bits, so at a rate of 1e-5 most updates are under half of a weight's last
place, and rounding to the nearest drops them. Rounding stochastically keeps them on average, and
needs no more memory. The noise depends only on the step and the parameter, so data-parallel copies
stay equal, and a resumed training repeats itself.
"""

import zlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sweeper.core.files import Json
from sweeper_kernels.adamw import AdamWStep

Group = Json


class RoundingAdamW(torch.optim.Optimizer):
    """torch's AdamW, with the same state. Rounded to the nearest, `exp_avg_sq` could never fall."""

    def __init__(self, groups: list[Group], rate: float, ops: ModuleType) -> None:
        super().__init__(groups, {"lr": rate, "betas": (0.9, 0.999), "eps": 1e-8})
        self._ops = ops

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for index, group, weight, grad in _with_gradients(self.param_groups):
            if not (state := self.state[weight]):
                state.update(
                    step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
                )
            state["step"] += 1
            step = AdamWStep.of(
                state["step"], group["lr"], group["betas"], group["eps"], group["weight_decay"]
            )
            moments = state["exp_avg"], state["exp_avg_sq"]
            self._ops.adamw_(weight, grad, *moments, step, _seed(state["step"], index))


class Rounding(torch.optim.Optimizer):
    """Any optimizer whose update does not depend on the weight, apart from its decay.

    The inner optimizer steps a tensor of zeros in each weight's place, which leaves the update
    there at full relative precision. That is then added to the weight.
    """

    def __init__(self, inner: torch.optim.Optimizer, ops: ModuleType) -> None:
        super().__init__(inner.param_groups, inner.defaults)
        self._inner, self._ops, self.state = inner, ops, inner.state

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for index, group, parameter, _ in _with_gradients(self.param_groups):
            weight = parameter.data
            parameter.data = torch.zeros_like(weight)
            try:
                self._inner.param_groups = [group | {"params": [parameter]}]
                self._inner.step()
                seed = _seed(self.state[parameter]["step"], index)
                decay = group["lr"] * group["weight_decay"]
                self._ops.add_update_(weight, parameter.data, decay, seed)
            finally:
                parameter.data = weight


def _with_gradients(groups: list[Group]) -> Iterator[tuple[int, Group, Tensor, Tensor]]:
    pairs = ((group, parameter) for group in groups for parameter in group["params"])
    for index, (group, parameter) in enumerate(pairs):
        if parameter.grad is not None:
            yield index, group, parameter, parameter.grad


def _seed(step: int, index: int) -> int:
    return zlib.crc32(f"{step} {index}".encode()) >> 1  # 31 bits, so Triton sees a single type
