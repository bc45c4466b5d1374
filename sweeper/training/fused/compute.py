"""How the fused layers compute: with which operations, in which type."""

from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from sweeper_kernels.products import add_product_


@dataclass(frozen=True)
class Compute:
    ops: ModuleType
    dtype: torch.dtype
    widening: bool  # the device's `widening_products`

    def add_product_(self, out: Tensor, left: Tensor, right: Tensor, beta: int = 1) -> None:
        add_product_(out, left, right, beta, self.widening)
