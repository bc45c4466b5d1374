"""The row of the file behind an example. The cache has only tokens, so the file is read again."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain

from sweeper.core.files import Json
from sweeper.data.formats.row import Number, Unreadable
from sweeper.data.texts import Item, open_files
from sweeper.spec.data import DataSpec


def file_rows(spec: DataSpec, places: Iterable[int]) -> Iterator[Json]:
    """`places` count from 1 through all the files, and never fall."""
    for item in _items(spec, places):
        yield {name: _plain(value) for name, value in item.cells.items()}


def where_is(spec: DataSpec, place: int) -> str:
    """Such as `train.jsonl:212`."""
    return next(_items(spec, [place])).where


def _items(spec: DataSpec, places: Iterable[int]) -> Iterator[Item]:
    items = enumerate(chain.from_iterable(file.items() for file in open_files(spec)), 1)
    reached = 0
    for place in places:
        while reached < place:
            reached, item = next(items)
        yield item


def _plain(value: object) -> object:
    """A cell as Python's own readers would give it."""
    if isinstance(value, dict):
        return {name: _plain(part) for name, part in value.items()}
    if isinstance(value, list):
        return [_plain(part) for part in value]
    if isinstance(value, Number):
        return json.loads(value)
    return None if isinstance(value, Unreadable) else value
