"""Made-up micro-batches that need as much memory as any that dealing can form from a file."""

import math
from collections.abc import Sequence

import numpy as np

from sweeper.data.dealing import Limits, MicroBatch
from sweeper.data.example import Example
from sweeper.data.pairs import shared_by_pair
from sweeper.data.prefixes import with_token

Lengths = tuple[int, ...]  # of an example's sequences


def worst_batches(
    longest: Sequence[Example], common: int, limits: Limits, held_tokens: int = 0
) -> list[MicroBatch]:
    """`longest` is the worst micro-batch without a cap on its tokens, the longest example first.

    Every row of the file begins with the same `common` tokens. These share no more than that, or
    than the prefix that is held for them.
    """
    if limits.allow(longest) and not held_tokens:
        return [[with_token(example, common, place) for place, example in enumerate(longest)]]
    shared = max(common, held_tokens)
    shapes = (
        _padded_shapes(longest, limits) if limits.is_padded else [_shape(longest, limits, shared)]
    )
    return [_made_up(longest, shape, shared, held_tokens) for shape in shapes]


def _shape(longest: Sequence[Example], limits: Limits, shared: int) -> list[Lengths]:
    """As few examples as fill the cap, and then the shortest possible, to have the most of them."""
    least = shared + 2
    sequences = len(longest[0].sequences)
    count = int(max(1, min(len(longest), limits.tokens / (least * sequences))))
    left = max(limits.tokens, len(longest[0]))
    shape = []
    for example in longest[:count]:
        lengths = []
        for sequence in example.sequences:
            lengths.append(int(max(least, min(len(sequence), left))))
            left -= lengths[-1]
        shape.append(tuple(lengths))
    return shape


def _padded_shapes(longest: Sequence[Example], limits: Limits) -> list[list[Lengths]]:
    """As many of the widest as fit, and one more at the width that then fits."""
    sequences = len(longest[0].sequences)
    width = max(len(sequence) for example in longest for sequence in example.sequences)
    count = max(1, int(limits.tokens // (width * sequences)))
    narrower = min(width, math.ceil(limits.tokens / (count + 1) / sequences))
    return [[(width,) * sequences] * count, [(max(2, narrower),) * sequences] * (count + 1)]


def _made_up(
    longest: Sequence[Example], shape: list[Lengths], shared: int, held_tokens: int
) -> MicroBatch:
    """Of those lengths, and with no fewer trained or distinct tokens than they leave room for."""
    total = sum(map(sum, shape))
    distinct = sum(len(example) - shared_by_pair(example) for example in longest)
    trained_left = sum(example.n_trained for example in longest)
    batch = []
    for place, lengths in enumerate(shape):
        parting = int(sum(lengths) * max(0, 1 - distinct / total))
        parting = max(shared + 1, min(parting, min(lengths) - 1))
        sequences = []
        for side, length in enumerate(lengths):
            tokens = np.resize(longest[0].tokens, length)
            tokens[shared : shared + 1] = place
            tokens[parting : parting + 1] = side
            trained = max(1, min(trained_left, length - 1 - held_tokens))
            trained_left -= trained
            sequences.append(Example(tokens, np.arange(length) >= length - trained))
        batch.append(Example.pair(*sequences) if sequences[1:] else sequences[0])
    return batch
