"""The tokens that examples begin with alike. Under causal attention they need computing once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sweeper.data.example import Example

Tokens = NDArray[np.int32]
_LEAST_SHARED = 8  # A shorter prefix saves less than it costs to gather its keys and values.


def needed(example: Example) -> Tokens:
    """The tokens that a loss depends on: those before the last trained one."""
    return example.tokens[: len(example) - 1 - int(example.trained[::-1].argmax())]


def in_sharing_order(examples: Sequence[Example]) -> list[Example]:
    """Sorted by their tokens, each shares with its predecessor all that it shares with any."""
    return sorted(examples, key=lambda example: needed(example).tobytes())


def common_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    (differing,) = (first[:length] != second[:length]).nonzero()
    return int(differing[0]) if len(differing) else length


def shared_lengths(rows: Sequence[Tokens]) -> list[int]:
    """How many tokens each row takes over from the one before it."""
    lengths = map(common_length, rows, rows[1:])
    return [0, *(length if length >= _LEAST_SHARED else 0 for length in lengths)]


def sharing_least(examples: Sequence[Example], among: Sequence[Example]) -> list[Example]:
    """Copies that share only what all of `among` do. One example alone vouches for nothing."""
    common = min((common_length(among[0].tokens, other.tokens) for other in among[1:]), default=0)
    return [with_token(example, common, place) for place, example in enumerate(examples)]


def with_token(example: Example, position: int, token: int) -> Example:
    tokens = example.tokens.copy()
    for start in {0, example.second}:  # Both sequences of a pair get it.
        tokens[start + position : start + position + 1] = token
    return replace(example, tokens=tokens)


def shared_share(examples: Sequence[Example], batch_size: int) -> float:
    """Of the examples' tokens, in batches of that size."""
    batches = (
        examples[start : start + batch_size] for start in range(0, len(examples), batch_size)
    )
    saved = sum(
        sum(
            shared_lengths(
                [*map(needed, in_sharing_order([s for e in batch for s in e.sequences]))]
            )
        )
        for batch in batches
    )
    return saved / sum(map(len, examples))
