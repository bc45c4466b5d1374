"""A source's examples, tokenized once into SQLite, which sorts and samples them on disk."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from hashlib import blake2b
from pathlib import Path
from typing import Any

from sweeper.core.errors import InputError
from sweeper.data.cache import cached, corpus_name, name_for
from sweeper.data.encoder import Encoded, Encoder
from sweeper.data.example import Example
from sweeper.data.pairs import has_equal_answers, shared_by_pair
from sweeper.data.texts import Item, open_source
from sweeper.data.tokenizing import Tokenizer
from sweeper.spec.schema import DataSpec

# `file_rows` are the file's own. `rows` are the examples made of them, less the tokens, so that it
# is quick to scan. `key` is a seeded hash of a row's cells, and `text_key` of the text made of
# them.
_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE file_rows (id INTEGER PRIMARY KEY, key, text_key);
CREATE TABLE rows (id INTEGER PRIMARY KEY, file_row, key, length, n_trained, uncut, shared);
CREATE TABLE examples (id INTEGER PRIMARY KEY, tokens_then_marks BLOB);
CREATE TABLE facts (json);
"""
# Rows of the same text share their lowest key, so they fall on one side of the split.
_JOIN_REPEATS = """
CREATE INDEX by_text ON file_rows (text_key, key);
UPDATE file_rows SET key = (
  SELECT min(key) FROM file_rows AS others WHERE others.text_key = file_rows.text_key
);
UPDATE rows SET key = (SELECT key FROM file_rows WHERE file_rows.id = rows.file_row);
CREATE INDEX by_key ON rows (key);
"""
_BAD = "a label or kto_tag of false, which marks a bad answer (dropped)"
_SPLIT = "several examples, as a turn is written differently once another follows"
_CONSTANT = "the very same answer, so the model can learn nothing else"
_EMPTY = "nothing to train on (dropped)"
_FILLED = "a prompt that fills data.max_length (dropped)"
_EQUAL = "chosen and rejected answers that are the same, or are once they are cut (dropped)"
_CUT = "an end that is cut off at data.max_length"


class Corpus:
    """Opening one builds it, unless the cache has it."""

    def __init__(self, spec: DataSpec, tokenizer: Tokenizer, seed: int, stop: str | None) -> None:
        name = f"{name_for(corpus_name(spec, tokenizer, seed), stop)}.db"
        self.path = cached(name, lambda path: _Builder(spec, tokenizer, seed, stop).write(path))
        self.spec, self.is_format_1 = spec, spec.is_format_1
        self.database = sqlite3.connect(f"{self.path.as_uri()}?immutable=1", uri=True)
        try:
            facts = json.loads(self.value("SELECT json FROM facts"))
        except sqlite3.DatabaseError:
            raise InputError(f"The token cache {self.path} is damaged. Delete it.") from None
        self.shapes: list[str] = facts["shapes"]
        self.largest_token: int = facts["largest_token"]
        counts = {what: count for what, (count, _) in facts["notes"].items()}
        self.truncated = counts.get(_CUT, 0)
        self.dropped = sum(counts.get(cause, 0) for cause in (_EMPTY, _FILLED, _BAD, _EQUAL))
        self.notes = [
            f"{count:,} {'row has' if count == 1 else 'rows have'} {what}, first at {where}."
            for what, (count, where) in facts["notes"].items()
        ]

    def value(self, query: str, *arguments: object) -> Any:
        return self.database.execute(query, arguments).fetchone()[0]

    def __getitem__(self, row: int) -> Example:
        return Example.from_bytes(
            self.value("SELECT tokens_then_marks FROM examples WHERE id = ?", row)
        )


class _Builder:
    """Writes a corpus, and counts what the user should be told about its rows."""

    def __init__(self, spec: DataSpec, tokenizer: Tokenizer, seed: int, stop: str | None) -> None:
        self._spec, self._salt = spec, f"{seed}\0".encode()
        self._encoder = Encoder(tokenizer, spec.max_length, self._note, stop)
        self._notes: dict[str, tuple[int, str]] = {}  # how many rows, and the first
        self._latest: dict[str, str] = {}
        self._shapes: dict[str, None] = {}
        self._kinds: set[bool] = set()  # whether each source is of pairs
        self._largest_token, self._kept_rows = -1, 0
        self._answers: dict[bytes, str] = {}  # the first two that differ, and where they stand

    def _note(self, what: str, where: str) -> None:
        count, first = self._notes.get(what, (0, where))
        # One row's turns may each raise the same note. Rows on one line of JSON share a place.
        repeated = self._latest.get(what) is where
        self._notes[what], self._latest[what] = (count + (not repeated), first), where

    def _items(self) -> Iterator[Item]:
        for source in self._spec.train:
            shape, items = open_source(source, self._spec, self._note)
            self._shapes[str(shape)] = None
            self._kinds.add(shape.kind == "preference")
            yield from items

    def write(self, path: Path) -> None:
        with closing(sqlite3.connect(path)) as database, database:
            database.executescript(_TABLES)
            for item, encoded in self._encoder.encode(self._items()):
                self._add(database, item, self._usable(item, encoded))
            if len(self._kinds) > 1:
                raise InputError(
                    "data.train mixes preference pairs with other rows. Keep one kind."
                )
            if not self._kept_rows:
                raise self._nothing_left()
            if len(self._answers) == 1 < self._kept_rows:
                self._notes[_CONSTANT] = (self._kept_rows, next(iter(self._answers.values())))
            database.executescript(_JOIN_REPEATS)
            facts = dict(
                shapes=list(self._shapes), notes=self._notes, largest_token=self._largest_token
            )
            database.execute("INSERT INTO facts VALUES (?)", (json.dumps(facts),))

    def _usable(self, item: Item, encoded: list[Encoded]) -> list[Encoded]:
        usable = [
            each
            for each in encoded
            if all(part.n_trained for part in each.example.sequences) and not item.marked_bad
        ]
        if any(has_equal_answers(each.example) for each in usable):
            self._note(_EQUAL, item.where)
            return []
        if not usable:
            self._note(_BAD if item.marked_bad else _FILLED if encoded else _EMPTY, item.where)
        elif any(each.uncut > self._spec.max_length for each in encoded):
            self._note(_CUT, item.where)
        if len(usable) > 1:
            self._note(_SPLIT, item.where)
        return usable

    def _add(self, database: sqlite3.Connection, item: Item, encoded: list[Encoded]) -> None:
        by_text = self._spec.is_format_1
        if by_text and not encoded:
            return
        keys = self._key(item.content if by_text else item.identity), self._key(item.content)
        file_row = database.execute("INSERT INTO file_rows VALUES (NULL, ?, ?)", keys).lastrowid
        self._kept_rows += bool(encoded)
        for example, uncut in ((each.example, each.uncut) for each in encoded):
            values = file_row, len(example), example.n_trained, uncut, shared_by_pair(example)
            database.execute("INSERT INTO rows VALUES (NULL, ?, NULL, ?, ?, ?, ?)", values)
            database.execute("INSERT INTO examples VALUES (NULL, ?)", (example.to_bytes(),))
            self._largest_token = max(self._largest_token, int(example.tokens.max()))
            if len(self._answers) < 2:
                self._answers.setdefault(example.tokens[example.trained].tobytes(), item.where)

    def _key(self, data: bytes) -> int:
        return int.from_bytes(blake2b(self._salt + data, digest_size=8).digest()) >> 1

    def _nothing_left(self) -> InputError:
        name = ", ".join(Path(source).name for source in self._spec.train)
        if _BAD in self._notes and _FILLED not in self._notes:
            return InputError(f"{name}: every row with an answer has {_BAD}.")
        if _EQUAL in self._notes:
            return InputError(f"{name}: every usable row has {_EQUAL}.")
        if _FILLED not in self._notes:
            return InputError(f"{name}: the text to train on is empty in every row.")
        return InputError(
            f"{name}: every prompt fills data.max_length ({self._spec.max_length} tokens), "
            "which leaves nothing to train on. Raise it."
        )
