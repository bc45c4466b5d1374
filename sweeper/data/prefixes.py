"""The tokens that examples begin with alike. Under causal attention they need computing once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sweeper.data.example import Example

Tokens = NDArray[np.int32]
_LEAST_SHARED = 8  # A shorter prefix saves less than it costs to gather its keys and values.
LEAST_HELD = 32  # A shorter prefix saves less than a pass of its own through the model costs.
_USUAL_FRACTION = 1 / 8
_BARELY_LONGER = 1.25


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


def computed_tokens(examples: Sequence[Example]) -> int:
    """In one micro-batch of them."""
    sequences = [sequence for example in examples for sequence in example.sequences]
    rows = list(map(needed, in_sharing_order(sequences)))
    return sum(map(len, rows)) - sum(shared_lengths(rows))


def opening(example: Example) -> Tokens:
    """The tokens that can be held for it: those before the first that predicts a trained one."""
    starts = [each.tokens[: each.trained.argmax() - 1] for each in example.sequences]
    return starts[0][: common_length(starts[0], starts[-1])]


def usual_prefix(examples: Sequence[Example], common: int) -> int:
    """The longest opening that a good part of them share, or 0 if it is not worth holding.

    Every row begins with `common` tokens. One that is barely longer would only cost a probe more.
    """
    openings = sorted(map(opening, examples), key=np.ndarray.tobytes)
    apart = max(2, int(_USUAL_FRACTION * len(openings)))
    usual = max(map(common_length, openings, openings[apart:]), default=0)
    length = usual if usual > _BARELY_LONGER * common else min(usual, common)
    return length if length >= LEAST_HELD else 0


def common_to_all(examples: Sequence[Example]) -> int:
    """One example alone vouches for nothing."""
    return min((common_length(examples[0].tokens, each.tokens) for each in examples[1:]), default=0)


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
    needed_tokens = sum(len(needed(each)) for example in examples for each in example.sequences)
    return (needed_tokens - sum(map(computed_tokens, batches))) / sum(map(len, examples))
