"""How the fused layers compute: with which operations, in which type."""

from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from sweeper.core.knobs import TrialConfig
from sweeper.devices.device import Device
from sweeper.models.precision import compute_dtype
from sweeper_kernels import load_ops
from sweeper_kernels.products import add_product_, onednn_product


@dataclass(frozen=True)
class Compute:
    ops: ModuleType
    dtype: torch.dtype
    widening: bool  # the device's `widening_products`
    onednn: bool  # The large products go to oneDNN, which cannot add into a tensor in place.

    @classmethod
    def of(cls, config: TrialConfig, device: Device) -> "Compute":
        dtype = compute_dtype(config.precision)
        onednn = device.onednn_products and dtype == torch.float32
        return cls(load_ops(config.kernels), dtype, device.widening_products, onednn)

    def product(self, left: Tensor, right: Tensor, added: Tensor | None = None) -> Tensor:
        """`left @ right + added`. The sum costs no extra pass, and may use `added` up."""
        if self.onednn:
            return onednn_product(left, right, added)
        return left @ right if added is None else added.addmm_(left, right)

    def add_product_(self, out: Tensor, left: Tensor, right: Tensor, beta: int = 1) -> None:
        if not self.onednn or out.ndim > 2:
            add_product_(out, left, right, beta, self.widening)
            return
        # oneDNN copies its left matrix if that is transposed, so the smaller one goes there.
        is_tall = out.shape[0] > out.shape[1]
        product = onednn_product(right.T, left.T).T if is_tall else onednn_product(left, right)
        if beta:
            out.add_(product)
        else:
            out.copy_(product)

    def write_product_(self, out: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
        if self.onednn:
            return torch.mul(onednn_product(left, right), scale, out=out)
        return out.addmm_(left, right, beta=0, alpha=scale)
