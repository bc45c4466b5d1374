"""Preference pairs as tokens: what their two sequences share, and the worst that a file holds."""

import sqlite3
from collections.abc import Callable

import numpy as np

from sweeper.data.example import Example
from sweeper.data.prefixes import common_length, needed, shared_lengths, with_token


def has_equal_answers(example: Example) -> bool:
    """A cut may leave one answer as the beginning of the other, which prefers nothing either."""
    if not example.second:
        return False
    chosen, rejected = (each.tokens for each in example.sequences)
    return common_length(chosen, rejected) == min(len(chosen), len(rejected))


def shared_by_pair(example: Example) -> int:
    if not example.second:
        return 0
    return sum(shared_lengths([needed(each) for each in example.sequences]))


def worst_pairs(
    select: Callable[[str, str], sqlite3.Cursor], count: int, common: int, max_length: int
) -> list[Example]:
    """Made-up pairs that no batch of the file outdoes in tokens, distinct tokens or trained ones.

    `select` queries the file's rows, which all begin with `common` tokens.
    """

    def highest(expression: str) -> list[int]:
        return [n for (n,) in select(expression, f"ORDER BY 1 DESC LIMIT {count}")]

    columns = "length", "length - shared", f"min(uncut, {max_length})", "n_trained"
    pairs = []
    for place, (total, distinct, longer, trained) in enumerate(
        zip(*map(highest, columns), strict=True)
    ):
        shorter = max(2, total - longer)
        shared = min(total - distinct, shorter - 1)
        first_trained = min(longer - 1, trained - min(shorter - 1, trained // 2))
        sides = [
            Example(np.zeros(length, np.int32), np.arange(length) >= max(1, length - n_trained))
            for length, n_trained in (
                (longer, first_trained),
                (shorter, max(1, trained - first_trained)),
            )
        ]
        pair = Example.pair(sides[0], with_token(sides[1], shared, 1))
        pairs.append(with_token(pair, max(0, min(common, shared - 1)), place % 2))
    return pairs
