"""Join the rows that links tie together into groups, each of which lies on one side of the split.

The links are sorted on disk. Memory holds a few numbers for each row.
"""

import sqlite3
from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b
from itertools import groupby

import numpy as np

from sweeper.data.links import REASONS, Kind

_HANDFUL = 10  # Fewer distinct values than this, each with more rows than this, are no groups.
# A row's key is that of the last of these that it has, so it holds while its group grows.
_KEYED_BY = (Kind.PROMPT, Kind.CONTEXT, Kind.ID, Kind.COLUMN)


def join_groups(
    database: sqlite3.Connection, links: str, tying: Sequence[Kind], rehash: bool
) -> list[str]:
    """Give the rows of each group one `key` and their number. Returns what tied them.

    `links` names their table. With `rehash`, a large group is no likelier to be held out than a
    small one, as it would be by its lowest key.
    """
    rows, last = database.execute("SELECT count(*), max(id) FROM file_rows").fetchone()
    database.execute(f"CREATE INDEX by_link ON {links} (kind, hash, file_row)")
    forest = _Forest(last + 1)
    reasons: Counter[str] = Counter()
    for kind in Kind:
        most_sharing, largest_group = _limits(kind, rows)
        if _is_a_handful(database, links, kind):
            most_sharing = 0
        shared = f"SELECT hash FROM {links} WHERE kind = ?1 GROUP BY hash HAVING count(*) > 1"
        query = f"SELECT hash, file_row FROM {links} WHERE kind = ?1 AND hash IN ({shared})"
        for link, found in groupby(database.execute(f"{query} ORDER BY hash", (kind,)), _first):
            members = list(dict.fromkeys(row for _, row in found))
            if len(members) > most_sharing:
                database.execute("INSERT INTO common_links VALUES (?, ?)", (kind, link))
            elif kind in tying:
                reasons[REASONS[kind]] += forest.join(members, largest_group)
    if links == "marks":
        _key_by_links(database, [kind for kind in _KEYED_BY if kind in tying])
    _store_keys(database, forest, rehash)
    return [reason for reason, joins in reasons.items() if joins]


def _key_by_links(database: sqlite3.Connection, kinds: Sequence[Kind]) -> None:
    for kind in kinds:
        database.execute(f"""
            UPDATE file_rows SET key = seeded(own.hash) FROM (
              SELECT file_row, min(hash) AS hash FROM marks WHERE kind = {kind:d}
              AND hash NOT IN (SELECT hash FROM common_links) GROUP BY file_row
            ) AS own WHERE own.file_row = file_rows.id
        """)


def _first(pair: tuple[int, int]) -> int:
    return pair[0]


def _limits(kind: Kind, rows: int) -> tuple[float, float]:
    """How many rows may have one link before it is boilerplate, and how large a group it may make.

    Weak links chain, as when many chats have one greeting and many others one farewell.
    """
    quarter = max(_HANDFUL, rows / 4)
    if kind in (Kind.COPY, Kind.COLUMN):
        return rows, rows
    if kind in (Kind.ID, Kind.CONTEXT):
        return rows / 2, rows / 2
    if kind is Kind.PROMPT:
        return min(rows / 2, max(_HANDFUL, rows / 8)), rows / 2
    # Beyond these, a long text is an instruction that a task's rows share, and not their passage.
    fraction = 1 / 50 if kind is Kind.SYSTEM_PASSAGE else 1 / 8
    return min(rows / 2, 200, max(2 * _HANDFUL, fraction * rows)), min(rows / 2, quarter)


def _is_a_handful(database: sqlite3.Connection, links: str, kind: Kind) -> bool:
    """Holding out one of a few prompts would leave a whole task untrained."""
    if kind is Kind.PASSAGE:  # Those are parts of the prompts.
        kind = Kind.PROMPT
    if kind not in (Kind.PROMPT, Kind.SYSTEM_PASSAGE):
        return False
    query = f"SELECT count(*) FROM {links} WHERE kind = ? GROUP BY hash LIMIT ?"
    counts = [count for (count,) in database.execute(query, (kind, _HANDFUL))]
    return 0 < len(counts) < _HANDFUL and sum(counts) > _HANDFUL * len(counts)


class _Forest:
    """Union-find over the rows' numbers."""

    def __init__(self, count: int) -> None:
        self.parents = np.arange(count, dtype=np.int32)
        self.sizes = np.ones(count, dtype=np.int32)

    def root(self, row: int) -> int:
        while (parent := int(self.parents[row])) != row:
            row = parent
        return row

    def join(self, rows: list[int], largest: float) -> bool:
        roots = sorted(set(map(self.root, rows)), key=lambda root: -self.sizes[root])
        size = int(self.sizes[roots].sum())
        if len(roots) == 1 or size > largest:
            return False
        self.parents[roots] = roots[0]
        self.sizes[roots[0]] = size
        return True


def _store_keys(database: sqlite3.Connection, forest: _Forest, rehash: bool) -> None:
    joined = np.flatnonzero((forest.parents != np.arange(len(forest.parents))) | (forest.sizes > 1))
    database.execute("CREATE TEMP TABLE members (file_row INTEGER PRIMARY KEY, root)")
    members = ((int(row), forest.root(int(row))) for row in joined)
    database.executemany("INSERT INTO members VALUES (?, ?)", members)
    database.create_function("rehashed", 1, _rehashed if rehash else int, deterministic=True)
    database.execute(
        """CREATE TEMP TABLE groups AS
        SELECT root, count(*) AS size, iif(min(key) = max(key), min(key), rehashed(min(key))) AS key
        FROM members JOIN file_rows ON id = file_row GROUP BY root"""
    )
    database.execute(
        """UPDATE file_rows SET key = groups.key, group_size = groups.size
        FROM members JOIN groups USING (root) WHERE members.file_row = file_rows.id"""
    )


def _rehashed(key: int) -> int:
    return int.from_bytes(blake2b(key.to_bytes(8), digest_size=8).digest()) >> 1
