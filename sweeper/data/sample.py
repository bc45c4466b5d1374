"""Pick the few examples that every trial of a study sees."""

from collections import Counter
from itertools import cycle, islice

import numpy as np

from sweeper.data.example import Example, Sample
from sweeper.data.split import Part, notes, summarise
from sweeper.data.tokenizing import Tokenizer
from sweeper.spec.schema import SampleSizes


def draw_sample(
    train: Part, held_out: Part, tokenizer: Tokenizer, sizes: SampleSizes, seed: int
) -> Sample:
    scored = _distinct_first(held_out, sizes.held_out)
    texts = (tokenizer.decode(row.tokens[row.trained], skip_special_tokens=True) for row in scored)
    distinct = min(sizes.train, len(train)) if train.corpus.is_format_1 else sizes.train
    return Sample(
        train=list(islice(cycle(train.stream(seed, 0, distinct)), sizes.train)),
        timed=_typical(train, sizes.timed),
        eval=scored,
        eval_bytes=max(1, sum(len(text.encode()) for text in texts)),
        longest=_longest(train, sizes.longest),
        summary=summarise(train, held_out),
        shapes=train.corpus.shapes,
        notes=notes(train, held_out),
    )


def _distinct_first(part: Part, count: int) -> list[Example]:
    is_repeat = "file_row > (SELECT min(file_row) FROM rows AS others WHERE others.key = rows.key)"
    return list(part.examples(f"{is_repeat}, key, id", count))


def _typical(train: Part, count: int) -> list[Example]:
    """Rows spread evenly over the file's lengths, shuffled, so that a few can stand for all."""
    places = Counter(int((n + 0.5) * len(train) / count) for n in range(count))
    by_length = enumerate(train.select("id", "ORDER BY length, id"))
    rows = [row for place, (row,) in by_length if place in places for _ in range(places[place])]
    return [train.corpus[int(row)] for row in np.random.default_rng(0).permutation(rows)]


def _longest(train: Part, count: int) -> list[Example]:
    most_trained = train.select("n_trained", f"ORDER BY n_trained DESC LIMIT {count}")
    return [
        Example(example.tokens, np.arange(len(example)) >= len(example) - n_trained)
        for example, (n_trained,) in zip(
            train.examples("length DESC, id", count), most_trained, strict=True
        )
    ]
