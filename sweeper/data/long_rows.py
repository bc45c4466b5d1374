"""A few rows that are far longer than the rest, and so decide every trial's peak memory."""

from collections.abc import Callable
from dataclasses import dataclass

from sweeper.core.units import format_size
from sweeper.data.example import Example
from sweeper.data.sampled import LongRows, Sample

_MOST_FRACTION, _MOST_ROWS = 0.01, 100  # More than this are no longer a few.
_TIMES_LONGER = 2
_SHORTEST = 256  # tokens. A shorter row costs little, however it compares.


def most_long_rows(rows: int) -> int:
    return max(1, min(_MOST_ROWS, int(_MOST_FRACTION * rows)))


def find_long_rows(lengths: list[int], where: str) -> LongRows | None:
    """`lengths` are of the longest rows in order, and one more than could count as a few."""
    for count in range(len(lengths) - 1, 0, -1):
        if lengths[count - 1] >= max(_SHORTEST, _TIMES_LONGER * lengths[count]):
            return LongRows(count, lengths[0], lengths[count], where)
    return None


@dataclass(frozen=True)
class LongRowCost:
    """The predicted peak of the leanest trial, with those rows and without them."""

    rows: LongRows
    with_bytes: int
    without_bytes: int
    limit_bytes: int

    @classmethod
    def of(
        cls,
        rows: LongRows,
        sample: Sample,
        predict: Callable[[list[Example], list[Example]], int],
        limit_bytes: int,
    ) -> "LongRowCost":
        """`predict` takes the longest train rows, and the scored ones."""
        parts = sample.longest, sample.eval
        shortened = ([_shortened(row, rows.next_length) for row in part] for part in parts)
        return cls(rows, predict(*parts), predict(*shortened), limit_bytes)

    @property
    def keeps_all_from_fitting(self) -> bool:
        return self.with_bytes > self.limit_bytes >= self.without_bytes

    def __str__(self) -> str:
        cost = (
            f"The smallest trial needs {format_size(self.with_bytes)}, where "
            f"{format_size(self.without_bytes)} would do for the other rows."
        )
        if self.keeps_all_from_fitting:
            cost += f" That alone keeps everything from fitting in {format_size(self.limit_bytes)}."
        return self.rows.sentence(cost)


def _shortened(example: Example, length: int) -> Example:
    """Its ends, which are the trained parts."""
    if len(example) <= length:
        return example
    each = max(2, length // len(example.sequences))
    parts = [Example(one.tokens[-each:], one.trained[-each:].copy()) for one in example.sequences]
    for part in parts:
        part.trained[0] = False
    return Example.pair(*parts) if example.second else parts[0]
