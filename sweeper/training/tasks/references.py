"""The untrained model's loss on each answer, kept on disk for every trial and training to reuse."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from hashlib import blake2b
from pathlib import Path

from sweeper.core.knobs import TrialConfig
from sweeper.core.models import ModelSource
from sweeper.data.cache import cached, name_for
from sweeper.data.example import Example

_TABLE = "CREATE TABLE nats (pair BLOB PRIMARY KEY, chosen, rejected) WITHOUT ROWID"
_WAIT_SECONDS = 120  # for another worker's write


class References:
    """Without a `source` they last only as long as this object."""

    def __init__(self, source: ModelSource | None, config: TrialConfig) -> None:
        if source and source.revision:
            start = source.revision, source.adapter_digest, source.new_tokens
            name = name_for("references", *start, config.quantization, config.precision)
            self._database = sqlite3.connect(cached(f"{name}.db", _create), timeout=_WAIT_SECONDS)
        else:
            self._database = sqlite3.connect(":memory:")
            self._database.execute(_TABLE)

    def __contains__(self, pair: Example) -> bool:
        return self._find(pair) is not None

    def __getitem__(self, pair: Example) -> tuple[float, float]:
        found = self._find(pair)
        assert found is not None, "Trainer.prepare has not seen this pair."
        return found

    def add(self, pairs: Sequence[Example], nats: Sequence[tuple[float, float]]) -> None:
        rows = [(_key(pair), *both) for pair, both in zip(pairs, nats, strict=True)]
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO nats VALUES (?, ?, ?)", rows)

    def _find(self, pair: Example) -> tuple[float, float] | None:
        query = "SELECT chosen, rejected FROM nats WHERE pair = ?"
        found = self._database.execute(query, (_key(pair),)).fetchone()
        # SQLite stores NaN as NULL.
        return found and tuple(float("nan") if nats is None else nats for nats in found)


def _create(path: Path) -> None:
    with closing(sqlite3.connect(path)) as database:
        database.execute(_TABLE)


def _key(pair: Example) -> bytes:
    return blake2b(pair.to_bytes(), digest_size=16).digest()
