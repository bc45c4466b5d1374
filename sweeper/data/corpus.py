"""A source's examples, tokenized once into SQLite, which sorts and samples them on disk."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np

from sweeper.data.cache import cached, corpus_name
from sweeper.data.conversation import Conversation
from sweeper.data.encoder import Encoder
from sweeper.data.example import Example
from sweeper.data.texts import Text, open_source
from sweeper.errors import InputError
from sweeper.spec.schema import DataSpec

# `key` is a seeded hash of the row's text. Apart from the tokens, `rows` is quick to scan.
_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE rows (id INTEGER PRIMARY KEY, key, length, n_trained, uncut);
CREATE TABLE examples (id INTEGER PRIMARY KEY, tokens_then_marks BLOB);
CREATE TABLE facts (json);
"""
_EMPTY = "nothing to train on (dropped)"
_FILLED = "a prompt that fills data.max_length (dropped)"
_CUT = "an end that is cut off at data.max_length"


class Corpus:
    def __init__(self, spec: DataSpec, tokenizer: Any, seed: int) -> None:
        name = f"{corpus_name(spec, tokenizer, seed)}.db"
        self.path = cached(name, lambda path: _Builder(spec, tokenizer, seed).write(path))
        self.uri = f"{self.path.as_uri()}?immutable=1"
        self.database = sqlite3.connect(self.uri, uri=True)
        try:
            facts = json.loads(self.value("SELECT json FROM facts"))
        except sqlite3.DatabaseError:
            raise InputError(f"The token cache {self.path} is damaged. Delete it.") from None
        self.shapes: list[str] = facts["shapes"]
        self.largest_token: int = facts["largest_token"]
        counts = {what: count for what, (count, _) in facts["notes"].items()}
        self.truncated = counts.get(_CUT, 0)
        self.dropped = counts.get(_EMPTY, 0) + counts.get(_FILLED, 0)
        self.notes = [
            f"{count:,} {'row has' if count == 1 else 'rows have'} {what}, first at {where}."
            for what, (count, where) in facts["notes"].items()
        ]

    def value(self, query: str, *arguments: object) -> Any:
        return self.database.execute(query, arguments).fetchone()[0]

    def __getitem__(self, row: int) -> Example:
        data = self.value("SELECT tokens_then_marks FROM examples WHERE id = ?", row)
        length = len(data) // 5
        return Example(
            np.frombuffer(data, "<i4", length), np.frombuffer(data, np.bool_, -1, 4 * length)
        )


class _Builder:
    def __init__(self, spec: DataSpec, tokenizer: Any, seed: int) -> None:
        self._spec, self._salt = spec, f"{seed}\0".encode()
        self._encoder = Encoder(tokenizer, spec.max_length, self._note)
        self._notes: dict[str, tuple[int, str]] = {}  # how many rows, and the first
        self._latest: dict[str, str] = {}
        self._shapes: dict[str, None] = {}

    def _note(self, what: str, where: str) -> None:
        count, first = self._notes.get(what, (0, where))
        # One row's turns may each raise the same note. Rows on one line of JSON share a place.
        repeated = self._latest.get(what) is where
        self._notes[what], self._latest[what] = (count + (not repeated), first), where

    def _items(self) -> Iterator[Text | Conversation]:
        for source in self._spec.train:
            shape, items = open_source(source, self._spec, self._note)
            self._shapes[str(shape)] = None
            yield from items

    def write(self, path: Path) -> None:
        largest = -1
        with closing(sqlite3.connect(path)) as database, database:
            database.executescript(_TABLES)
            for row in self._encoder.encode(self._items()):
                example = row.example
                if example is None or not (n_trained := example.n_trained):
                    self._note(_EMPTY if example is None else _FILLED, row.where)
                    continue
                if row.uncut > len(example):
                    self._note(_CUT, row.where)
                key = int.from_bytes(blake2b(self._salt + row.content, digest_size=8).digest()) >> 1
                sizes = len(example), n_trained, row.uncut
                database.execute("INSERT INTO rows VALUES (NULL, ?, ?, ?, ?)", (key, *sizes))
                data = example.tokens.astype("<i4").tobytes() + example.trained.tobytes()
                database.execute("INSERT INTO examples VALUES (NULL, ?)", (data,))
                largest = max(largest, int(example.tokens.max()))
            if largest < 0:
                raise self._nothing_left()
            database.execute("CREATE INDEX by_key ON rows (key)")
            facts = dict(shapes=list(self._shapes), notes=self._notes, largest_token=largest)
            database.execute("INSERT INTO facts VALUES (?)", (json.dumps(facts),))

    def _nothing_left(self) -> InputError:
        name = ", ".join(Path(source).name for source in self._spec.train)
        if _FILLED not in self._notes:
            return InputError(f"{name}: the text to train on is empty in every row.")
        return InputError(
            f"{name}: every prompt fills data.max_length ({self._spec.max_length} tokens), "
            "which leaves nothing to train on. Raise it."
        )
