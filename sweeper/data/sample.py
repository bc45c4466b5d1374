"""Pick the few examples that every trial of a study sees."""

import json
from collections import Counter
from itertools import chain, islice

import numpy as np

from sweeper.core.files import Json
from sweeper.data.example import Example, Sample
from sweeper.data.formats.row import Number, Unreadable
from sweeper.data.pairs import worst_pairs
from sweeper.data.prefixes import with_token
from sweeper.data.split import Part, long_rows, notes, summarise
from sweeper.data.texts import open_files
from sweeper.data.tokenizing import Tokenizer
from sweeper.spec.schema import SampleSizes

_DISTINCT_FIRST = (
    "file_row > (SELECT min(file_row) FROM rows AS others WHERE others.key = rows.key), key, id"
)


def draw_sample(train: Part, held_out: Part, tokenizer: Tokenizer, sizes: SampleSizes) -> Sample:
    scored = list(held_out.examples(_DISTINCT_FIRST, sizes.held_out))
    texts = (tokenizer.decode(row.tokens[row.trained], skip_special_tokens=True) for row in scored)
    return Sample(
        timed=_typical(train, sizes.timed),
        eval=scored,
        eval_bytes=max(1, sum(len(text.encode()) for text in texts)),
        longest=_longest(train, sizes.longest),
        summary=summarise(train, held_out),
        shapes=train.corpus.shapes,
        notes=notes(train, held_out),
        eval_rows=_file_rows(held_out, sizes.held_out) if sizes.with_rows else [],
        long_rows=long_rows(train, held_out),
    )


def _file_rows(part: Part, count: int) -> list[Json]:
    """The row behind each scored example. The cache has only tokens, so the file is reread."""
    places = [n for (n,) in part.select("file_row", f"ORDER BY {_DISTINCT_FIRST} LIMIT {count}")]
    spec, wanted = part.corpus.spec, set(places)
    items = chain.from_iterable(file.items() for file in open_files(spec))
    rows = {n: item.cells for n, item in enumerate(islice(items, max(places)), 1) if n in wanted}
    return [{name: _plain(value) for name, value in rows[n].items()} for n in places]


def _plain(value: object) -> object:
    """A cell as Python's own readers would give it."""
    if isinstance(value, dict):
        return {name: _plain(part) for name, part in value.items()}
    if isinstance(value, list):
        return [_plain(part) for part in value]
    if isinstance(value, Number):
        return json.loads(value)
    return None if isinstance(value, Unreadable) else value


def _typical(train: Part, count: int) -> list[Example]:
    """Rows spread evenly over the file's lengths, shuffled, so that a few can stand for all."""
    places = Counter(int((n + 0.5) * len(train) / count) for n in range(count))
    by_length = enumerate(train.select("id", "ORDER BY length, id"))
    rows = [row for place, (row,) in by_length if place in places for _ in range(places[place])]
    return [train.corpus[int(row)] for row in np.random.default_rng(0).permutation(rows)]


def _longest(train: Part, count: int) -> list[Example]:
    if next(train.examples(limit=1)).second:
        return worst_pairs(train.select, count, train.common_prefix(), train.corpus.spec.limit)
    most_trained = train.select("n_trained", f"ORDER BY n_trained DESC LIMIT {count}")
    longest = [
        Example(example.tokens, np.arange(len(example)) >= len(example) - n_trained)
        for example, (n_trained,) in zip(
            train.examples("length DESC, id", count), most_trained, strict=True
        )
    ]
    # These few may share more than the whole file does, so they are made to differ where it does.
    common = train.common_prefix()
    return [with_token(example, common, place % 2) for place, example in enumerate(longest)]
