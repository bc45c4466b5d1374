"""A micro-batch: examples laid end to end in one row of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sweeper.data.example import Example
from sweeper.devices.backend import Backend


@dataclass(frozen=True)
class Batch:
    """Padding, if any, follows each example, where causal attention needs no mask to ignore it."""

    numbers: Tensor  # every index below, so that the batch reaches the device in one copy
    lengths: tuple[int, ...]  # padding included
    examples: Sequence[Example]
    full_length: bool  # every row is just as long as the data's longest, so this shape will recur
    is_filler: bool = False  # It counts for nothing, and keeps this process in step with others.

    @classmethod
    def of(cls, examples: Sequence[Example], padded: bool, longest: int) -> "Batch":
        lengths = [len(example) for example in examples]
        if padded:
            lengths = [max(lengths)] * len(lengths)
        offsets = np.cumsum([0, *lengths])
        tokens, trained = np.zeros(offsets[-1], np.int64), np.zeros(offsets[-1], np.bool_)
        for start, example in zip(offsets, examples, strict=False):
            tokens[start : start + len(example)] = example.tokens
            trained[start : start + len(example)] = example.trained
        positions = np.arange(len(tokens)) - np.repeat(offsets[:-1], lengths)
        (targets_at,) = trained.nonzero()
        parts = [tokens, positions, targets_at - 1, tokens[targets_at], offsets]
        numbers = torch.from_numpy(np.concatenate(parts))
        return cls(numbers, tuple(lengths), examples, set(lengths) == {longest})

    @cached_property
    def trained_counts(self) -> list[int]:
        return [example.n_trained for example in self.examples]

    @property
    def n_trained(self) -> int:
        return sum(self.trained_counts)

    def to(self, device: torch.device, backend: Backend) -> "Batch":
        # Copied on a CPU too, so that the memory meter counts it as it does on a GPU.
        numbers = backend.pin(self.numbers).to(device, non_blocking=True, copy=True)
        return replace(self, numbers=numbers)

    def _part(self, index: int) -> Tensor:
        total = sum(self.lengths)
        sizes = [total, total, self.n_trained, self.n_trained, len(self.lengths) + 1]
        return self.numbers.narrow(0, sum(sizes[:index]), sizes[index])

    @property
    def tokens(self) -> Tensor:
        return self._part(0)

    @property
    def positions(self) -> Tensor:
        return self._part(1)

    @property
    def predictors(self) -> Tensor:
        """The places whose next token is trained on."""
        return self._part(2)

    @property
    def targets(self) -> Tensor:
        return self._part(3)

    @property
    def offsets(self) -> Tensor:
        return self._part(4)
