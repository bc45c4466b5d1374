"""Hold examples out, and pick the few that every trial of a study sees."""

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sweeper.data.corpus import Corpus
from sweeper.data.example import DataSummary, Example, Sample
from sweeper.errors import InputError
from sweeper.spec.domains import ends
from sweeper.spec.schema import Spec


@dataclass(frozen=True)
class Part:
    corpus: Corpus
    rows: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.rows)

    def examples(self, rows: NDArray[np.intp]) -> list[Example]:
        return [self.corpus[row] for row in rows]

    def shuffled(self, seed: int, epoch: int = 0, skip: int = 0) -> Iterator[Example]:
        order = np.random.default_rng([seed, epoch]).permutation(self.rows)
        return (self.corpus[row] for row in order[skip:])


def split(spec: Spec, tokenizer: Any) -> tuple[Part, Part]:
    """The train and held-out parts. A share is chosen by content, so repeats stay together."""
    data = spec.data
    assert data.train is not None
    corpus = Corpus(data.train, data, tokenizer, spec.seed)
    if isinstance(data.eval, Path):
        other = Corpus(data.eval, data, tokenizer, spec.seed)
        return Part(corpus, np.arange(len(corpus))), Part(other, np.arange(len(other)))
    keys = np.sort(corpus.keys)
    if keys[0] == keys[-1]:
        raise InputError(
            f"{data.train.name} has only one distinct usable row, so none can be held out. "
            "Add rows, or name a file in data.eval."
        )
    last_held = keys[max(1, round(data.eval * len(keys))) - 1]
    held = (corpus.keys <= last_held) & (corpus.keys < keys[-1])
    return Part(corpus, np.flatnonzero(~held)), Part(corpus, np.flatnonzero(held))


def draw_sample(
    spec: Spec, train: Part, held_out: Part, tokenizer: Any, timed_steps: int = 1
) -> Sample:
    order = np.random.default_rng(spec.seed).permutation(train.rows)
    count = spec.finalist_examples if spec.search.finalists else spec.budget.train_examples
    step = int(max(ends(spec.domains["effective_batch_size"])))
    timed = _typical(train, step * max(1, min(timed_steps, spec.budget.train_examples // step)))
    by_key = held_out.rows[np.argsort(held_out.corpus.keys[held_out.rows], kind="stable")]
    _, firsts = np.unique(held_out.corpus.keys[by_key], return_index=True)
    distinct_first = np.concatenate([by_key[firsts], np.delete(by_key, firsts)])
    scored = held_out.examples(distinct_first[: spec.budget.eval_examples])
    texts = (tokenizer.decode(it.tokens[it.trained], skip_special_tokens=True) for it in scored)
    return Sample(
        train=train.examples(np.resize(order, count)),
        timed=timed,
        eval=scored,
        eval_bytes=max(1, sum(len(text.encode()) for text in texts)),
        longest=_longest(train, int(max(ends(spec.domains["batch_size"])))),
        summary=summarise(train, held_out),
    )


def _typical(train: Part, count: int) -> list[Example]:
    """Rows spread evenly over the file's lengths, shuffled, so that a few can stand for all."""
    by_length = train.rows[np.argsort(train.corpus.lengths[train.rows], kind="stable")]
    places = ((np.arange(count) + 0.5) * len(by_length) / count).astype(int)
    return train.examples(np.random.default_rng(0).permutation(by_length[places]))


def _longest(train: Part, count: int) -> list[Example]:
    by_length = np.argsort(-train.corpus.lengths[train.rows], kind="stable")[:count]
    most_trained = np.sort(train.corpus.n_trained[train.rows])[::-1]
    return [
        Example(example.tokens, np.arange(len(example)) >= len(example) - n_trained)
        for example, n_trained in zip(
            train.examples(train.rows[by_length]), most_trained, strict=False
        )
    ]


def summarise(train: Part, held_out: Part) -> DataSummary:
    digest = sha256()
    for part in (train, held_out):
        digest.update(len(part.rows).to_bytes(8))
        for row in part.rows:
            example = part.corpus[row]
            digest.update(len(example).to_bytes(8))
            digest.update(example.tokens.astype("<i4").tobytes() + example.trained.tobytes())
    corpora = {train.corpus, held_out.corpus}
    return DataSummary(
        train_examples=len(train.rows),
        eval_examples=len(held_out.rows),
        tokens=int(train.corpus.lengths[train.rows].sum()),
        trained_tokens=int(train.corpus.n_trained[train.rows].sum()),
        truncated=sum(corpus.truncated for corpus in corpora),
        dropped=sum(corpus.dropped for corpus in corpora),
        digest=digest.hexdigest(),
    )
