"""The rows that a model, or any that it went on from, has trained on or was chosen by.

They are known by their marks (`links.py`), so the record holds no text, and a row is found again
in any later file. No model is tested on a group that has one of them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sweeper.core.errors import InputError
from sweeper.core.files import replacing
from sweeper.data.cache import name_for
from sweeper.data.links import Kind, in_sql
from sweeper.data.part import Part

NAME = "seen-rows.npy"
UNRECORDED = (
    "An earlier sweeper has trained or chosen what this goes on from, and kept no record of its "
    "rows. Any of the file's may be among them, so none can test. Name new rows in data.test."
)
_OF_A_MODEL = "training.json"
_GAP = -1  # stands among the marks if some rows were not recorded
Marks = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Seen:
    marks: Marks = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def read(cls, folders: Iterable[Path]) -> "Seen":
        """Of models and studies. A folder that is not sweeper's says nothing."""
        found = cls()
        for given in folders:
            # A merged model keeps its adapter in a subfolder.
            is_inside = (given.parent / _OF_A_MODEL).exists() and not (given / NAME).exists()
            folder = given.parent if is_inside else given
            if (folder / NAME).exists():
                try:
                    found |= cls(np.load(folder / NAME))
                except (ValueError, EOFError):
                    raise InputError(f"{folder / NAME} is damaged. Put it back.") from None
            elif any((folder / name).exists() for name in (_OF_A_MODEL, "study.json")):
                found |= cls(np.array([_GAP]))
        return found

    @classmethod
    def of(cls, train: Part, choosing: Part, test: Part, trained: Sequence[Part]) -> "Seen":
        """The rows that choose, and those that are `trained`.

        What the parts share with each other has been judged to be no leak, so it is left out.
        """
        of_choosing = _marks(choosing)
        shared = np.union1d(np.intersect1d(_marks(train), of_choosing), _marks(test))
        own = np.setdiff1d(np.concatenate([of_choosing, *map(_marks, trained)]), shared)
        return cls(np.union1d(own, _marks(choosing, f"kind = {Kind.COPY:d}")))

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(np.union1d(self.marks, other.marks))

    @property
    def has_gap(self) -> bool:
        return _GAP in self.marks

    def write(self, folder: Path) -> None:
        with replacing(folder / NAME) as partial, partial.open("wb") as file:
            np.save(file, self.marks)

    def unseen(self, part: Part) -> Part:
        """Without each group of which a row has been seen."""
        if not self.marks.size:
            return part
        kinds = in_sql([Kind.COPY] if part.corpus.spec.group == "row" else Kind)
        pairs = part.corpus.database.execute(f"""
            SELECT key, hash FROM marks JOIN file_rows ON id = file_row
            WHERE kind IN {kinds} AND file_row IN (SELECT file_row FROM rows WHERE {part.condition})
        """)
        table = np.fromiter(pairs, "i8, i8")
        keys = np.unique(table["f0"][np.isin(table["f1"], self.marks)]).tolist()
        if not keys:
            return part
        name = f"seen_{name_for(keys)}"
        database = part.corpus.database
        database.execute(f"CREATE TEMP TABLE IF NOT EXISTS {name} (key INTEGER PRIMARY KEY)")
        database.executemany(f"INSERT OR IGNORE INTO {name} VALUES (?)", zip(keys))
        database.commit()
        return part.where(f"+key NOT IN {name}")


def _marks(part: Part, condition: str = "TRUE") -> Marks:
    found = part.corpus.database.execute(f"""
        SELECT hash FROM marks WHERE {condition} AND hash NOT IN (SELECT hash FROM common_links)
        AND file_row IN (SELECT file_row FROM rows WHERE {part.condition})
    """)
    return np.fromiter((mark for (mark,) in found), np.int64)
