"""Linear layers that read one input, each with a LoRA adapter or none, and their backward pass.

With `low = scale * x @ A.T`, a layer computes `y = x @ W.T + low @ B.T`. Backward needs only `low`,
which is tiny, and `x`, which the caller recomputes. A quantized `W` is expanded for one product and
then dropped.

DoRA multiplies each output by a gain: its magnitude over the length of its row of the adapted
weight. As in the paper and in peft, backward takes that length as a constant.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Grads = dict[Tensor, Tensor]


class _Base:
    """A plain, NF4 or int8 linear layer."""

    def __init__(self, module: Any, ops: ModuleType, dtype: torch.dtype) -> None:
        self._module, self._ops, self._dtype = module, ops, dtype
        self.weight, self.bias = module.weight, module.bias
        self._nf4 = getattr(module.weight, "quant_state", None)
        self._int8 = module.state if module.weight.dtype == torch.int8 else None

    def matrix(self) -> Tensor:
        if self._nf4 is not None:
            return self._ops.dequantize_nf4(self.weight.data, self._nf4, self._dtype)
        if self._int8 is not None:
            return self._int8.CB.to(self._dtype).mul_(self._int8.SCB[:, None] / 127)
        return self.weight if self.weight.dtype == self._dtype else self.weight.to(self._dtype)

    def add_product(self, out: Tensor | None, x: Tensor) -> Tensor:
        """`out` plus this layer's output. Adding inside the large product costs no extra pass."""
        if self._int8 is not None:  # On a GPU its forward pass quantizes the input as well.
            return self._module(x) if out is None else out.add_(self._module(x))
        out = x @ self.matrix().T if out is None else out.addmm_(x, self.matrix().T)
        return out if self.bias is None else out.add_(self.bias)


@dataclass(frozen=True)
class _Adapter:
    index: int  # of its layer in the group
    a: Tensor
    b: Tensor
    working_b: Tensor  # in the compute type
    columns: slice  # its part of the stacked low-rank activations
    magnitude: Tensor | None  # DoRA's


@dataclass(frozen=True)
class Low:
    """The adapters' low-rank activations, and the dropout masks that made them."""

    values: Tensor
    masks: list[Tensor]
    lengths: dict[int, Tensor]  # of the adapted rows, for each layer that has DoRA


class Projections:
    def __init__(self, modules: Sequence[Any], ops: ModuleType, dtype: torch.dtype) -> None:
        self._bases = [_Base(getattr(m, "base_layer", m), ops, dtype) for m in modules]
        self._adapters: list[_Adapter] = []
        self._scale, self._dropout, rank = 1.0, 0.0, 0
        for index, module in enumerate(modules):
            if not hasattr(module, "lora_A"):
                continue
            a, b = module.lora_A["default"].weight, module.lora_B["default"].weight
            working_b = b.detach().to(dtype)
            dora = module.use_dora["default"]
            magnitude = module.lora_magnitude_vector["default"].weight if dora else None
            columns = slice(rank, rank + len(a))
            self._adapters.append(_Adapter(index, a, b, working_b, columns, magnitude))
            self._scale = module.scaling["default"]
            self._dropout = getattr(module.lora_dropout["default"], "p", 0.0)
            rank += len(a)
        self._magnitudes = {it.index: it for it in self._adapters if it.magnitude is not None}
        # The working tensors, and the parameters that they must be refreshed from.
        self.copies = [(it.working_b, it.b) for it in self._adapters if it.b.dtype != dtype]
        if self._adapters:
            # The A matrices are stacked, so that the input is read once for all of them.
            self._a = torch.cat([it.a.detach() for it in self._adapters]).to(dtype)
            self.copies += [(self._a[it.columns], it.a) for it in self._adapters]

    def reduce(self, x: Tensor, training: bool) -> Low | None:
        if not self._adapters:
            return None
        low, masks = x.new_empty(len(x), len(self._a)), []
        if not (training and self._dropout):
            lengths = {it.index: self._lengths(it) for it in self._magnitudes.values()}
            return Low(low.addmm_(x, self._a.T, beta=0, alpha=self._scale), [], lengths)
        for it in self._adapters:
            dropped, mask = torch.native_dropout(x, self._dropout, True)
            low[:, it.columns].addmm_(dropped, self._a[it.columns].T, beta=0, alpha=self._scale)
            masks.append(mask)
        return Low(low, masks, {})

    def outputs(self, x: Tensor, low: Low | None) -> list[Tensor]:
        adapters = {it.index: it for it in self._adapters}
        outputs = []
        for index, base in enumerate(self._bases):
            it = adapters.get(index)
            update = low.values[:, it.columns] @ it.working_b.T if it and low else None
            outputs.append(base.add_product(update, x))
            if (gain := self._gain(index, low)) is not None:
                outputs[-1].mul_(gain)
                if base.bias is not None:
                    outputs[-1].add_(base.bias * (1 - gain))
        return outputs

    def low_grad(self, output_grads: Sequence[Tensor], low: Low | None) -> Low | None:
        """The gradient of `x @ A.T`, which both halves of the backward pass start from."""
        if low is None:
            return None
        grad = torch.empty_like(low.values)
        for it in self._adapters:
            b = self._gained(it.working_b, it.index, low)
            grad[:, it.columns].addmm_(output_grads[it.index], b, beta=0, alpha=self._scale)
        return Low(grad, low.masks, low.lengths)

    def input_grad(self, output_grads: Sequence[Tensor], low_grad: Low | None) -> Tensor:
        grad = None
        if low_grad and low_grad.masks:
            for it, mask in zip(self._adapters, low_grad.masks, strict=True):
                part = self._drop(low_grad.values[:, it.columns] @ self._a[it.columns], mask)
                grad = part if grad is None else grad.add_(part)
        elif low_grad:
            grad = low_grad.values @ self._a
        for index, (base, out) in enumerate(zip(self._bases, output_grads, strict=True)):
            out = self._gained(out.T, index, low_grad).T if self._magnitudes else out
            grad = out @ base.matrix() if grad is None else grad.addmm_(out, base.matrix())
        assert grad is not None
        return grad

    def weight_grads(
        self, x: Tensor, output_grads: Sequence[Tensor], low: Low | None, low_grad: Low | None
    ) -> Grads:
        grads: Grads = {}
        for base, out in zip(self._bases, output_grads, strict=True):
            if base.weight.requires_grad:
                grads[base.weight] = _product(out.T, x, base.weight.dtype)
            if base.bias is not None and base.bias.requires_grad:
                grads[base.bias] = out.sum(0, dtype=base.bias.dtype)
        if low is None or low_grad is None:
            return grads
        stacked = None if low.masks else _product(low_grad.values.T, x, torch.float32)
        for place, it in enumerate(self._adapters):
            out, values = output_grads[it.index], low.values[:, it.columns]
            grads[it.b] = self._gained(_product(out.T, values, it.b.dtype), it.index, low)
            if it.magnitude is not None:
                base = self._bases[it.index]
                plain = base.add_product(values @ it.working_b.T, x)
                plain = plain if base.bias is None else plain.sub_(base.bias)
                total = plain.mul_(out).sum(0, dtype=it.magnitude.dtype)
                grads[it.magnitude] = total.div_(low.lengths[it.index])
                del plain
            if stacked is not None:
                grads[it.a] = stacked[it.columns]
            else:
                dropped = self._drop(x, low.masks[place])
                grads[it.a] = _product(low_grad.values[:, it.columns].T, dropped, it.a.dtype)
        return grads

    def _lengths(self, it: _Adapter) -> Tensor:
        """Of the rows of `W + scale * B @ A`, with the square expanded so that it is not formed."""
        matrix, a, b = self._bases[it.index].matrix(), self._a[it.columns], it.b * self._scale
        across = _product(matrix, a.T, torch.float32).mul_(2).addmm_(b, it.a @ it.a.T)
        squares = torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32).square_()
        return squares.add_(across.mul_(b).sum(1)).sqrt_()

    def _gain(self, index: int, low: Low | None) -> Tensor | None:
        it = self._magnitudes.get(index)
        return (
            it.magnitude / low.lengths[index] if it and low and it.magnitude is not None else None
        )

    def _gained(self, rows: Tensor, index: int, low: Low | None) -> Tensor:
        gain = self._gain(index, low)
        return rows if gain is None else torch.mul(rows, gain[:, None], out=torch.empty_like(rows))

    def _drop(self, x: Tensor, mask: Tensor) -> Tensor:
        return torch.ops.aten.native_dropout_backward(x, mask, 1 / (1 - self._dropout))


def _product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """`left @ right` in `dtype`. A GPU widens as it accumulates, so fp16 cannot overflow."""
    if left.is_cuda and left.dtype != dtype:
        return torch.mm(left, right, out_dtype=dtype)
    return (left @ right).to(dtype)
