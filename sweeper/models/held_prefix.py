"""A prefix whose keys and values are computed once, for several micro-batches of one step.

The weights do not change within a step. So the prefix runs forward first, each micro-batch attends
to its keys and values and adds to their gradients, and the prefix runs backward last.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from sweeper.data.example import Example
from sweeper.data.prefixes import Tokens

Slot = tuple[object, str]  # a layer's attention, and "keys" or "values"


@dataclass(eq=False)
class HeldPrefix:
    tokens: Tokens
    is_trained: bool = False  # It will run backward, so its gradients are summed.
    output: Tensor | None = None  # of its forward pass, once that has run
    _tensors: dict[Slot, Tensor] = field(default_factory=dict)
    _grads: dict[Slot, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def example(self) -> Example:
        """One for which just the prefix has to be computed."""
        tokens = np.append(self.tokens, self.tokens[-1])
        return Example(tokens, np.arange(len(tokens)) == len(self))

    def hold(self, slot: Slot, x: Tensor) -> None:
        """`x` may end with spare rows. Checkpointing computes it twice, which changes nothing."""
        if slot not in self._tensors:
            self._tensors[slot] = x.detach()[: len(self)]
            if self.is_trained:
                self._grads[slot] = torch.zeros_like(x, dtype=torch.float32)

    def before(self, slot: Slot, x: Tensor) -> Tensor:
        return torch.cat([self._tensors[slot], x])

    def take_gradient(self, slot: Slot, grad: Tensor) -> Tensor:
        """Of the gradient of `before`, the prefix's part is kept, and the rest is returned."""
        self._grads[slot][: len(self)] += grad[: len(self)]
        return grad[len(self) :]

    def give_gradient(self, slot: Slot, grad: Tensor) -> Tensor:
        """To the prefix's own backward pass: that gradient, plus all that was kept."""
        del self._tensors[slot]
        return self._grads.pop(slot).add_(grad)

    def finish(self) -> None:
        """No loss depends on its output. The gradients enter at each layer's keys and values."""
        output = self.output
        self.output = None
        if output is not None and output.requires_grad:
            output.backward(torch.zeros_like(output))
        self._tensors.clear()
        self._grads.clear()
