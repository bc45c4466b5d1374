"""Linear layers that read one input, each with a LoRA adapter or none, and their backward pass.

With `low = scale * x @ A.T`, a layer computes `y = x @ W.T + low @ B.T`. Backward needs only `low`,
which is tiny, and `x`, which the caller recomputes. A quantized `W` is expanded for one product and
then dropped.

On short rows a GPU waits for the host to launch each product, so adapters share theirs. The A
matrices are one matrix, and neighbours with B matrices of one shape take one batched product.

DoRA multiplies each output by a gain: its magnitude over the length of its row of the adapted
weight. As in the paper and in peft, backward takes that length as a constant.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from sweeper.models.fused.compute import Compute
from sweeper.models.fused.gradients import (
    add_gradient,
    gradient_of,
    stack_of,
    stacked_gradient_of,
)
from sweeper_kernels import torch_ops


class _Base:
    """A plain, NF4 or int8 linear layer."""

    def __init__(self, module: Any, compute: Compute) -> None:
        self._module, self._ops, self._dtype = module, compute.ops, compute.dtype
        self.weight, self.bias, self._product = module.weight, module.bias, compute.product
        self._nf4 = getattr(module.weight, "quant_state", None)
        self._int8 = module.state if module.weight.dtype == torch.int8 else None

    def matrix(self) -> Tensor:
        if self._nf4 is not None:
            # The Triton kernel is for bytes whose scales are quantized too, as sweeper stores them.
            is_usual = self._nf4.nested and self.weight.dtype == torch.uint8
            ops = self._ops if is_usual else torch_ops
            return ops.dequantize_nf4(self.weight, self._nf4, self._dtype)
        if self._int8 is not None:
            return self._int8.CB.to(self._dtype).mul_(self._int8.SCB[:, None] / 127)
        return self.weight if self.weight.dtype == self._dtype else self.weight.to(self._dtype)

    def add_product(self, out: Tensor | None, x: Tensor) -> Tensor:
        """`out` plus this layer's output. Adding inside the large product costs no extra pass."""
        if self._int8 is not None:  # On a GPU its forward pass quantizes the input as well.
            return self._module(x) if out is None else out.add_(self._module(x))
        out = self._product(x, self.matrix().T, out)
        return out if self.bias is None else out.add_(self.bias)


@dataclass(frozen=True)
class _Adapter:
    """One linear layer's LoRA weights."""

    index: int  # of its layer in the group
    a: Tensor
    b: Tensor
    working_b: Tensor  # in the compute type
    columns: slice  # its part of the low-rank activations
    magnitude: Tensor | None  # DoRA's


class _SameShape:
    """Neighbouring adapters of one shape, such as those of gate and up."""

    def __init__(self, modules: Sequence[tuple[int, Any]], start: int, dtype: torch.dtype) -> None:
        self.parameters_b = [module.lora_B["default"].weight for _, module in modules]
        stack = [b.detach() for b in self.parameters_b]
        self.working_b = (torch.stack(stack) if len(stack) > 1 else stack[0][None]).to(dtype)
        self._start, self._rank = start, self.working_b.shape[2]
        self.adapters = []
        for place, (index, module) in enumerate(modules):
            dora = module.use_dora["default"]
            adapter = _Adapter(
                index=index,
                a=module.lora_A["default"].weight,
                b=self.parameters_b[place],
                working_b=self.working_b[place],
                columns=slice(start + place * self._rank, start + (place + 1) * self._rank),
                magnitude=module.lora_magnitude_vector["default"].weight if dora else None,
            )
            self.adapters.append(adapter)

    def part(self, low: Tensor) -> Tensor:
        """Their columns of the low-rank activations, as `(adapters, tokens, rank)`."""
        shape = len(self.adapters), low.shape[0], self._rank
        return low.as_strided(shape, (self._rank, low.shape[1], 1), self._start)

    def stack(self, output_grads: Sequence[Tensor]) -> Tensor | None:
        """Their outputs' gradients as one tensor, if that takes no copy."""
        if len(self.adapters) == 1 or self.adapters[0].magnitude is not None:
            return None
        return stack_of([output_grads[adapter.index] for adapter in self.adapters])


@dataclass(frozen=True)
class LowRank:
    """The adapters' low-rank activations, and the dropout masks that made them."""

    values: Tensor
    masks: list[Tensor]
    lengths: dict[int, Tensor]  # of the adapted rows, for each layer that has DoRA


class Projections:
    """A group of linear layers with one input, such as queries, keys and values."""

    def __init__(self, modules: Sequence[Any], compute: Compute) -> None:
        self._compute = compute
        self._bases = [_Base(getattr(m, "base_layer", m), compute) for m in modules]
        self._same_shape: list[_SameShape] = []
        self._adapters: list[_Adapter] = []
        adapted = [(index, m) for index, m in enumerate(modules) if hasattr(m, "lora_A")]
        for _, same_shape in groupby(adapted, lambda pair: pair[1].out_features):
            start = self._adapters[-1].columns.stop if self._adapters else 0
            self._same_shape.append(_SameShape(list(same_shape), start, compute.dtype))
            self._adapters += self._same_shape[-1].adapters
        self._magnitudes = {
            adapter.index: adapter for adapter in self._adapters if adapter.magnitude is not None
        }
        # The working tensors, and the parameters that they must be refreshed from.
        self.copies = [
            (adapter.working_b, adapter.b)
            for adapter in self._adapters
            if adapter.working_b.untyped_storage() is not adapter.b.untyped_storage()
        ]
        if adapted:
            first = adapted[0][1]
            self._scale = first.scaling["default"]
            self._dropout = getattr(first.lora_dropout["default"], "p", 0.0)
            self._parameters_a = [adapter.a for adapter in self._adapters]
            self._a = torch.cat([a.detach() for a in self._parameters_a]).to(compute.dtype)
            self.copies += [(self._a[adapter.columns], adapter.a) for adapter in self._adapters]

    def reduce(self, x: Tensor, training: bool) -> LowRank | None:
        if not self._adapters:
            return None
        low, masks = x.new_empty(x.shape[0], self._a.shape[0]), []
        if not (training and self._dropout):
            lengths = {
                adapter.index: self._lengths(adapter) for adapter in self._magnitudes.values()
            }
            return LowRank(
                self._compute.write_product_(low, x, self._a.T, self._scale), [], lengths
            )
        for adapter in self._adapters:
            dropped, mask = torch.native_dropout(x, self._dropout, True)
            low[:, adapter.columns].addmm_(
                dropped, self._a[adapter.columns].T, beta=0, alpha=self._scale
            )
            masks.append(mask)
        return LowRank(low, masks, {})

    def outputs(self, x: Tensor, low: LowRank | None) -> list[Tensor]:
        updates: dict[int, Tensor] = {}
        if low and not self._compute.onednn:
            for same_shape in self._same_shape:
                stack = torch.bmm(same_shape.part(low.values), same_shape.working_b.mT)
                updates.update(
                    zip((adapter.index for adapter in same_shape.adapters), stack, strict=True)
                )
        outputs = [base.add_product(updates.get(n), x) for n, base in enumerate(self._bases)]
        if low is None:
            return outputs
        for adapter in self._adapters:
            out, bias = outputs[adapter.index], self._bases[adapter.index].bias
            if not updates:
                out.addmm_(low.values[:, adapter.columns], adapter.working_b.T)
            if (gain := self._gain(adapter.index, low)) is not None:
                out.mul_(gain)
                if bias is not None:
                    out.add_(bias * (1 - gain))
        return outputs

    def low_grad(self, output_grads: Sequence[Tensor], low: LowRank | None) -> LowRank | None:
        """The gradient of `x @ A.T`, which both halves of the backward pass start from."""
        if low is None:
            return None
        grad = torch.empty_like(low.values)
        for same_shape in self._same_shape:
            if (stack := same_shape.stack(output_grads)) is not None:
                same_shape.part(grad).baddbmm_(
                    stack, same_shape.working_b, beta=0, alpha=self._scale
                )
                continue
            for adapter in same_shape.adapters:
                b = self._gained(adapter.working_b, adapter.index, low)
                own = grad[:, adapter.columns]
                self._compute.write_product_(own, output_grads[adapter.index], b, self._scale)
        return LowRank(grad, low.masks, low.lengths)

    def input_grad(self, output_grads: Sequence[Tensor], low_grad: LowRank | None) -> Tensor:
        grad = None
        if low_grad and low_grad.masks:
            for adapter, mask in zip(self._adapters, low_grad.masks, strict=True):
                part = self._drop(
                    low_grad.values[:, adapter.columns] @ self._a[adapter.columns], mask
                )
                grad = part if grad is None else grad.add_(part)
        elif low_grad:
            grad = self._compute.product(low_grad.values, self._a)
        for index, (base, out) in enumerate(zip(self._bases, output_grads, strict=True)):
            out = self._gained(out.T, index, low_grad).T if self._magnitudes else out
            grad = self._compute.product(out, base.matrix(), grad)
        assert grad is not None
        return grad

    def add_weight_grads(
        self,
        x: Tensor,
        output_grads: Sequence[Tensor],
        low: LowRank | None,
        low_grad: LowRank | None,
    ) -> None:
        for base, out in zip(self._bases, output_grads, strict=True):
            if base.weight.requires_grad:
                self._add_product(base.weight, out.T, x)
            if base.bias is not None and base.bias.requires_grad:
                add_gradient(base.bias, out.sum(0, dtype=base.bias.dtype))
        if low is None or low_grad is None:
            return
        if low.masks:
            for adapter, mask in zip(self._adapters, low.masks, strict=True):
                self._add_product(
                    adapter.a, low_grad.values[:, adapter.columns].T, self._drop(x, mask)
                )
        else:
            grad, beta = stacked_gradient_of(self._parameters_a)
            self._compute.add_product_(grad.flatten(0, 1), low_grad.values.T, x, beta)
        for same_shape in self._same_shape:
            if (stack := same_shape.stack(output_grads)) is not None:
                grad, beta = stacked_gradient_of(same_shape.parameters_b)
                self._compute.add_product_(grad, stack.mT, same_shape.part(low.values), beta)
                continue
            for adapter in same_shape.adapters:
                if adapter.magnitude is None:
                    self._add_product(
                        adapter.b, output_grads[adapter.index].T, low.values[:, adapter.columns]
                    )
                else:
                    self._add_dora_grads(
                        adapter, adapter.magnitude, x, output_grads[adapter.index], low
                    )

    def _add_product(self, parameter: Tensor, left: Tensor, right: Tensor) -> None:
        grad, beta = gradient_of(parameter)
        self._compute.add_product_(grad, left, right, beta)

    def _add_dora_grads(
        self, adapter: _Adapter, magnitude: Tensor, x: Tensor, out: Tensor, low: LowRank
    ) -> None:
        base, values = self._bases[adapter.index], low.values[:, adapter.columns]
        add_gradient(adapter.b, self._gained(self._wide_product(out.T, values), adapter.index, low))
        plain = base.add_product(values @ adapter.working_b.T, x)
        plain = plain if base.bias is None else plain.sub_(base.bias)
        total = plain.mul_(out).sum(0, dtype=magnitude.dtype)
        add_gradient(magnitude, total.div_(low.lengths[adapter.index]))

    def _lengths(self, adapter: _Adapter) -> Tensor:
        """Of the rows of `W + scale * B @ A`, with the square expanded so that it is not formed."""
        matrix, a, b = (
            self._bases[adapter.index].matrix(),
            self._a[adapter.columns],
            adapter.b * self._scale,
        )
        across = self._wide_product(matrix, a.T).mul_(2).addmm_(b, adapter.a @ adapter.a.T)
        squares = torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32).square_()
        return squares.add_(across.mul_(b).sum(1)).sqrt_()

    def _wide_product(self, left: Tensor, right: Tensor) -> Tensor:
        out = left.new_empty(left.shape[0], right.shape[1], dtype=torch.float32)
        self._compute.add_product_(out, left, right, beta=0)
        return out

    def _gain(self, index: int, low: LowRank | None) -> Tensor | None:
        adapter = self._magnitudes.get(index)
        return (
            adapter.magnitude / low.lengths[index]
            if adapter and low and adapter.magnitude is not None
            else None
        )

    def _gained(self, rows: Tensor, index: int, low: LowRank | None) -> Tensor:
        gain = self._gain(index, low)
        return rows if gain is None else torch.mul(rows, gain[:, None], out=torch.empty_like(rows))

    def _drop(self, x: Tensor, mask: Tensor) -> Tensor:
        return torch.ops.aten.native_dropout_backward(x, mask, 1 / (1 - self._dropout))
