"""Hold examples out. No part is ever in memory as a whole."""

import json
import random
import sqlite3
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path

import numpy as np

from sweeper.core.errors import InputError
from sweeper.data.cache import cached, name_for
from sweeper.data.corpus import Corpus
from sweeper.data.example import DataSummary, Example
from sweeper.data.prefixes import common_length
from sweeper.data.tokenizing import Tokenizer
from sweeper.spec.schema import DataSpec

_PRIME = 2**31 - 1


@dataclass(frozen=True)
class Part:
    """The train or the held-out examples of a corpus."""

    corpus: Corpus
    condition: str = "TRUE"  # on `rows`, in SQL. The + keeps a scan from going by the index.

    def __len__(self) -> int:
        return self._count

    @cached_property
    def _count(self) -> int:
        return self.total("count(*)")

    def select(self, columns: str, rest: str = "") -> sqlite3.Cursor:
        query = f"SELECT {columns} FROM rows WHERE {self.condition} {rest}"
        return self.corpus.database.execute(query)

    def total(self, expression: str) -> int:
        return self.select(expression).fetchone()[0]

    def examples(self, order: str = "id", limit: int = -1, skip: int = 0) -> Iterator[Example]:
        rows = self.select("id", f"ORDER BY {order} LIMIT {limit} OFFSET {skip}")
        return (self.corpus[row] for (row,) in rows)

    def shuffled(
        self, seed: int, epoch: int = 0, skip: int = 0, limit: int = -1
    ) -> Iterator[Example]:
        return self.examples(_order(seed, epoch), limit, skip)

    def stream(self, seed: int, start: int, stop: int) -> Iterator[Example]:
        """The examples that a training sees between two counts. Each epoch has its own order."""
        while start < stop:
            epoch, skip = divmod(start, len(self))
            taken = min(stop - start, len(self) - skip)
            yield from self.shuffled(seed, epoch, skip, taken)
            start += taken

    def common_prefix(self) -> int:
        """How many tokens all its examples begin with: as many as its first and last do."""
        stored = "(SELECT tokens_then_marks FROM examples WHERE examples.id = rows.id)"
        *ends, shortest = self.select(f"min({stored}), max({stored}), min(length)").fetchone()
        return common_length(*(np.frombuffer(end, "<i4", shortest - 1) for end in ends))

    def first(self, seed: int, count: int) -> "Part":
        """The examples that the first epoch begins with, as a part of their own."""
        if count >= len(self):
            return self
        chosen = f"SELECT id FROM rows WHERE {self.condition} ORDER BY {_order(seed, 0)}"
        return Part(self.corpus, f"id IN ({chosen} LIMIT {count})")


def _order(seed: int, epoch: int) -> str:
    """Keys are already random, and a row's number parts its repeats."""
    rng = random.Random(f"{seed} {epoch}")
    a, b = rng.randrange(1, _PRIME), rng.randrange(1, _PRIME)
    return f"(key % {_PRIME} * {a} + id * {b}) % {_PRIME}, id"


def split(
    data: DataSpec, seed: int, tokenizer: Tokenizer, stop: str | None = None
) -> tuple[Part, Part]:
    """The train and held-out parts. A share is chosen by key, so repeats stay together.

    `stop` is a token to end a chat's trained turns with, in place of the template's own.
    """
    corpus = Corpus(data, tokenizer, seed, stop)
    if other := data.held_out():
        return Part(corpus), Part(Corpus(other, tokenizer, seed, stop))
    lowest, highest = (corpus.value(f"SELECT {end}(key) FROM rows") for end in ("min", "max"))
    if lowest == highest:
        raise InputError(
            f"{Path(data.train[0]).name} has only one distinct usable row, so none can be "
            "held out. Add rows, or name a file in data.eval."
        )
    assert isinstance(data.eval, float)
    # Rows that were dropped count too, or a change of max_length would move the line.
    count = max(1, round(data.eval * corpus.value("SELECT max(id) FROM file_rows")))
    last = corpus.value("SELECT key FROM file_rows ORDER BY key LIMIT 1 OFFSET ?", count - 1)
    last = max(lowest, min(last, highest - 1))
    return Part(corpus, f"+key > {last}"), Part(corpus, f"+key <= {last}")


def notes(train: Part, held_out: Part) -> list[str]:
    """What the user should know of how the rows were read."""
    found = list(dict.fromkeys(train.corpus.notes + held_out.corpus.notes))
    if train.corpus is not held_out.corpus:
        seen = "SELECT EXISTS (SELECT 1 FROM file_rows WHERE text_key = ?)"
        keys = held_out.corpus.database.execute("SELECT text_key FROM file_rows")
        if leaked := sum(train.corpus.value(seen, key) for (key,) in keys):
            found.append(
                f"{leaked:,} held-out rows are also trained on, which flatters the eval loss."
            )
    return found


def summarise(train: Part, held_out: Part) -> DataSummary:
    """The digest reads every token, so it is cached too."""

    def write(path: Path) -> None:
        path.write_text(json.dumps(asdict(_summary(train, held_out))))

    name = name_for(*((part.corpus.path.name, part.condition) for part in (train, held_out)))
    return DataSummary(**json.loads(cached(f"{name}.json", write).read_text()))


def _summary(train: Part, held_out: Part) -> DataSummary:
    digest = sha256()
    for part in (train, held_out):
        digest.update(len(part).to_bytes(8))
        data = "(SELECT tokens_then_marks FROM examples WHERE examples.id = rows.id)"
        for length, example in part.select(f"length, {data}", "ORDER BY id"):
            digest.update(length.to_bytes(8) + example)
    corpora = {train.corpus, held_out.corpus}
    return DataSummary(
        train_examples=len(train),
        eval_examples=len(held_out),
        tokens=train.total("sum(length)"),
        trained_tokens=train.total("sum(n_trained)"),
        truncated=sum(corpus.truncated for corpus in corpora),
        dropped=sum(corpus.dropped for corpus in corpora),
        digest=digest.hexdigest(),
    )
