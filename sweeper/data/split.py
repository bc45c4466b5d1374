"""Hold examples out. No part is ever in memory as a whole."""

import json
import math
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from hashlib import sha256
from itertools import chain
from pathlib import Path

import numpy as np

from sweeper.core.errors import InputError
from sweeper.data.cache import cached, name_for
from sweeper.data.corpus import Corpus
from sweeper.data.example import Example
from sweeper.data.long_rows import find_long_rows, most_long_rows
from sweeper.data.prefixes import common_length
from sweeper.data.sampled import DataSummary, LongRows
from sweeper.data.stream import PRIME, Stream
from sweeper.data.tokenizing import Tokenizer
from sweeper.spec.data import DataSpec, HeldOutRows

# The share that is held out of a file of fewer rows than this.
_SHARES = {1000: 0.2, 20_000: 0.1, 100_000: 0.05, 250_000: 0.02, 10**6: 0.01, math.inf: 0.005}
SCORED_ON_TRAINED = (
    "data.train and data.eval are the same rows, so the score is that of trained rows. It says "
    "nothing of new ones."
)


@dataclass(frozen=True)
class Part:
    """The train or the held-out examples of a corpus."""

    corpus: Corpus
    condition: str = "TRUE"  # on `rows`, in SQL. The + keeps a scan from going by the index.
    left_out: int = 0  # rows of the file that are in the eval file or the test file too
    is_also_scored: bool = False  # The same rows were given to train on and to hold out.

    def __len__(self) -> int:
        return self._count

    @cached_property
    def _count(self) -> int:
        return self.total("count(*)")

    def select(self, columns: str, rest: str = "") -> sqlite3.Cursor:
        query = f"SELECT {columns} FROM rows WHERE {self.condition} {rest}"
        return self.corpus.database.execute(query)

    def where(self, condition: str) -> "Part":
        return replace(self, condition=f"({self.condition}) AND {condition}")

    def total(self, expression: str) -> int:
        return self.select(expression).fetchone()[0]

    def examples(self, order: str = "id", limit: int = -1) -> Iterator[Example]:
        rows = self.select("id", f"ORDER BY {order} LIMIT {limit}")
        return (self.corpus[row] for (row,) in rows)

    def shuffled(self, limit: float = math.inf) -> Iterator[Example]:
        """The same order for every seed."""
        return self.stream(0).between(0, int(min(limit, len(self))))

    def stream(self, seed: int) -> Stream:
        table = np.fromiter(self.select(f"id, key % {PRIME}"), "i4, i4")
        return Stream(self.corpus.path, table["f0"].copy(), table["f1"].copy(), seed)

    def common_prefix(self) -> int:
        """How many tokens all its examples begin with: as many as its first and last do."""
        stored = "(SELECT tokens_then_marks FROM examples WHERE examples.id = rows.id)"
        *ends, shortest = self.select(f"min({stored}), max({stored}), min(length)").fetchone()
        return common_length(*(np.frombuffer(end, "<i4", shortest - 1) for end in ends))


def split(
    data: DataSpec, seed: int, tokenizer: Tokenizer, stop: str | None = None
) -> tuple[Part, Part]:
    """The train and held-out parts. A share is chosen by key, so a group stays together.

    `stop` is a token to end a chat's trained turns with, in place of the template's own.
    """
    train, held_out = _train_and_held_out(data, seed, tokenizer, stop)
    if (test := given_test(data, seed, tokenizer, stop)) is None:
        return train, held_out
    return _without(train, test.corpus, "train", "test"), _without(
        held_out, test.corpus, "eval", "test"
    )


def given_test(data: DataSpec, seed: int, tokenizer: Tokenizer, stop: str | None) -> Part | None:
    tested = data.tested()
    return Part(Corpus(tested, tokenizer, seed, stop, like=data)) if tested else None


def held_out_share(corpus: Corpus, written: HeldOutRows) -> float:
    """`auto` keeps enough rows to choose by and to test, and no more. 0 means another file."""
    if written != "auto":
        return written if isinstance(written, float) else 0
    rows = corpus.value("SELECT count(*) FROM file_rows")
    return next(share for most_rows, share in _SHARES.items() if rows < most_rows)


def _train_and_held_out(
    data: DataSpec, seed: int, tokenizer: Tokenizer, stop: str | None
) -> tuple[Part, Part]:
    corpus = Corpus(data, tokenizer, seed, stop)
    if other := data.held_out():
        held_out = Part(Corpus(other, tokenizer, seed, stop, like=data))
        if _have_the_same_rows(corpus, held_out.corpus):
            return Part(corpus, is_also_scored=True), held_out
        if data.rules != "group":
            return Part(corpus), held_out
        return _without(Part(corpus), held_out.corpus, "train", "eval"), held_out
    if corpus.value("SELECT min(key) = max(key) FROM rows"):
        what = "distinct usable row" if data.group in ("auto", "row") else f"value of {data.group}"
        raise InputError(
            f"{Path(data.train[0].source).name} has only one {what}, so none can be held out. "
            "Add rows, or name a file in data.eval."
        )
    held = _held_out(corpus, held_out_share(corpus, data.eval))
    return Part(corpus, f"NOT ({held})"), Part(corpus, f"{held} AND NOT is_repeat")


def _held_out(corpus: Corpus, fraction: float) -> str:
    """The condition that takes the groups of the lowest keys, until they make up that fraction."""
    # Rows that were dropped count too, or a change of max_length would move the line.
    rows = corpus.value("SELECT count(*) FROM file_rows")
    count = max(1, round(fraction * rows))
    small = "TRUE"
    if corpus.spec.rules == "group":
        # One large group would be all that is scored, so it is trained on if others can serve.
        middle = "SELECT group_size FROM file_rows ORDER BY 1 LIMIT 1 OFFSET ?"
        largest = max(count, corpus.value(middle, (rows - 1) // 2))
        if corpus.value("SELECT min(group_size) FROM rows") <= largest:
            small = f"group_size <= {largest}"
    lowest = corpus.value(f"SELECT min(key) FROM rows WHERE {small}")
    highest = corpus.value("SELECT max(key) FROM rows")
    taken = f"SELECT key FROM file_rows WHERE {small} ORDER BY key LIMIT {count}"
    last = max(lowest, min(corpus.value(f"SELECT max(key) FROM ({taken})"), highest - 1))
    return f"+key <= {last} AND {small}"


@contextmanager
def _attached(corpus: Corpus, other: Corpus) -> Iterator[None]:
    corpus.database.execute("ATTACH ? AS other", (f"{other.path.as_uri()}?immutable=1",))
    yield
    corpus.database.commit()
    corpus.database.execute("DETACH other")


def _have_the_same_rows(corpus: Corpus, other: Corpus) -> bool:
    only_in = "SELECT count(*) FROM {}.file_rows WHERE copy NOT IN (SELECT copy FROM {}.file_rows)"
    with _attached(corpus, other):
        sides = (("main", "other"), ("other", "main"))
        return not any([corpus.value(only_in.format(*each)) for each in sides])


def also_in(corpus: Corpus, other: Corpus) -> str:
    """The condition for rows that the other has too: as a copy, or by their prompt."""
    table = f"also_in_{other.path.stem}"
    common = "SELECT hash FROM main.common_prompts UNION SELECT hash FROM other.common_prompts"
    with _attached(corpus, other):
        corpus.database.execute(f"CREATE TEMP TABLE IF NOT EXISTS {table} (id INTEGER PRIMARY KEY)")
        corpus.database.execute(f"""
            INSERT OR IGNORE INTO {table} SELECT id FROM main.file_rows
            WHERE copy IN (SELECT copy FROM other.file_rows)
            OR prompt IN (SELECT prompt FROM other.file_rows EXCEPT SELECT * FROM ({common}))
        """)
    return f"file_row IN {table}"


def _without(part: Part, other: Corpus, key: str, other_key: str) -> Part:
    """The keys are those under `data` that name the two."""
    shared = also_in(part.corpus, other)
    if not (left_out := part.where(shared).total("count(DISTINCT file_row)")):
        return part
    rest = replace(part.where(f"NOT {shared}"), left_out=part.left_out + left_out)
    if not len(rest):
        advice = "or leave it out" if other_key == "test" else "or give it as a share such as 0.1"
        raise InputError(
            f"Every row of data.{key} is in data.{other_key} too, or has a prompt that is. Name "
            f"other rows in data.{other_key}, {advice}."
        )
    return rest


def long_rows(train: Part, held_out: Part) -> LongRows | None:
    """A held-out row counts too, since scoring it is part of a trial's peak."""
    corpora = {train.corpus, held_out.corpus}
    limit = most_long_rows(len(train) + len(held_out)) + 1
    query = f"SELECT length FROM rows WHERE NOT is_repeat ORDER BY length DESC LIMIT {limit}"
    lengths = {corpus: [n for (n,) in corpus.database.execute(query)] for corpus in corpora}
    if train.is_also_scored:
        lengths = {train.corpus: lengths[train.corpus]}
    where = max(lengths, key=lambda corpus: lengths[corpus][0]).longest_row
    return find_long_rows(sorted(chain(*lengths.values()), reverse=True)[:limit], where)


def notes(train: Part, held_out: Part) -> list[str]:
    """What the user should know of how the rows were read."""
    found = list(dict.fromkeys(train.corpus.notes + held_out.corpus.notes))
    if lost := _lost_share(train, held_out):
        found.append(
            f"The cut at {train.corpus.spec.limit:,} tokens loses {max(lost, 0.001):.1%} of the "
            "tokens that would be trained."
        )
    if train.left_out:
        others = "data.eval or data.test" if train.corpus.spec.test else "data.eval"
        found.append(
            f"{train.left_out:,} of the train rows are in {others} too, as a copy or by their "
            "prompt. They are left out of training."
        )
    if held_out.left_out:
        found.append(f"{held_out.left_out:,} held-out rows are in data.test too, and only test.")
    if train.is_also_scored:
        found.append(SCORED_ON_TRAINED)
    return found


def _lost_share(train: Part, held_out: Part) -> float:
    corpora = {train.corpus, held_out.corpus}
    lost = sum(corpus.lost_tokens for corpus in corpora)
    kept = "SELECT sum(n_trained) FROM rows WHERE NOT is_repeat"
    return lost / (lost + sum(corpus.value(kept) for corpus in corpora)) if lost else 0.0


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
        groups=train.corpus.value("SELECT count(DISTINCT key) FROM rows"),
        left_out=train.left_out,
        lost_share=_lost_share(train, held_out),
        scored_on_trained=train.is_also_scored,
        distinct_rows=train.total(
            "count(DISTINCT (SELECT copy FROM file_rows WHERE id = file_row))"
        ),
    )
