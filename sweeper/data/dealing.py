"""Deal a step's examples into micro-batches. No way of dealing changes the step's loss."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from sweeper.data.example import Example
from sweeper.data.prefixes import LEAST_HELD, common_length, computed_tokens, opening

MicroBatch = list[Example]
_TOKENS_PER_BATCH = 32  # One more micro-batch takes about as long as this many more tokens.


@dataclass(frozen=True)
class Limits:
    """Of one micro-batch. An example that is above them goes alone."""

    examples: int
    tokens: float = math.inf
    is_padded: bool = False  # Padding counts as tokens.
    shares_prefixes: bool = False
    held_tokens: int = 0  # at most, in a prefix that is held from one micro-batch to the next

    def size(self, examples: Sequence[Example]) -> int:
        lengths = [len(sequence) for example in examples for sequence in example.sequences]
        return len(lengths) * max(lengths) if self.is_padded else sum(lengths)

    def allow(self, examples: Sequence[Example]) -> bool:
        if len(examples) == 1:
            return True
        return len(examples) <= self.examples and self.size(examples) <= self.tokens


@dataclass(frozen=True)
class Group:
    """Micro-batches whose examples all begin with one prefix, which is computed once for them."""

    micro_batches: list[MicroBatch]
    held_tokens: int = 0


def deal(examples: Sequence[Example], limits: Limits) -> list[Group]:
    if not examples:
        return []
    if limits.allow(examples):
        return [Group([list(examples)])]
    if limits.is_padded:
        return [Group(_in_runs(sorted(examples, key=len), limits))]
    if not limits.shares_prefixes:
        return [Group(_evenly(examples, limits))]
    ordered = sorted(examples, key=lambda example: example.tokens.tobytes())
    groups = []
    rest = []
    for held_tokens, members in _by_prefix(ordered, limits.held_tokens):
        if held_tokens and not limits.allow(members):
            groups.append(Group(_cheapest(members, limits, held_tokens), held_tokens))
        else:
            rest += members
    return [*groups, Group(_cheapest(rest, limits, 0))] if rest else groups


def _by_prefix(ordered: list[Example], most: int) -> list[tuple[int, list[Example]]]:
    """The branches of the examples' prefix tree at which holding a prefix saves the most tokens."""
    if most < LEAST_HELD:
        return [(0, ordered)]
    openings = [opening(example)[:most] for example in ordered]
    shared = [common_length(*pair) for pair in pairwise(openings)]

    def best(start: int, stop: int) -> tuple[int, list[tuple[int, list[Example]]]]:
        if stop - start == 1:
            return 0, [(0, ordered[start:stop])]
        length = min(shared[start : stop - 1])
        forks = [place + 1 for place in range(start, stop - 1) if shared[place] == length]
        branches = [best(*ends) for ends in pairwise([start, *forks, stop])]
        saved_apart = sum(saved for saved, _ in branches)
        saved_together = length * (stop - start - 1)
        if length >= LEAST_HELD and saved_together >= saved_apart:
            return saved_together, [(length, ordered[start:stop])]
        return saved_apart, [group for _, groups in branches for group in groups]

    return best(0, len(ordered))[1]


def _cheapest(ordered: list[Example], limits: Limits, held_tokens: int) -> list[MicroBatch]:
    """Even micro-batches, unless keeping neighbours together saves work."""

    def cost(batches: list[MicroBatch]) -> int:
        return sum(computed_tokens(each) - held_tokens + _TOKENS_PER_BATCH for each in batches)

    return min(_evenly(ordered, limits), _in_runs(ordered, limits), key=cost)


def _evenly(examples: Sequence[Example], limits: Limits) -> list[MicroBatch]:
    """The longest first, each to the lightest micro-batch. If one is left over, there are more."""
    longest_first = sorted(examples, key=len, reverse=True)
    tokens = sum(min(len(example), limits.tokens) for example in examples)
    count = math.ceil(max(len(examples) / limits.examples, tokens / limits.tokens))
    while True:
        batches: list[MicroBatch] = [[] for _ in range(count)]
        lightest = [(0, place) for place in range(count)]
        for example in longest_first:
            size, place = heapq.heappop(lightest)
            if size and size + len(example) > limits.tokens:
                break
            batches[place].append(example)
            if len(batches[place]) < limits.examples:
                heapq.heappush(lightest, (size + len(example), place))
        else:
            return list(filter(None, batches))
        count += max(1, count // 8)


def _in_runs(ordered: Sequence[Example], limits: Limits) -> list[MicroBatch]:
    """Neighbours stay together, in runs as even as their least number allows."""

    def runs(limits: Limits) -> list[MicroBatch]:
        batches: list[MicroBatch] = []
        for example in ordered:
            if batches and limits.allow([*batches[-1], example]):
                batches[-1].append(example)
            else:
                batches.append([example])
        return batches

    full = runs(limits)
    even = runs(replace(limits, examples=math.ceil(len(ordered) / len(full))))
    return min(even, full, key=len)
