"""Find a row's column however its name is written, and take a cell as text."""

import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache
from typing import Any

from sweeper.core.errors import InputError
from sweeper.core.knob import label
from sweeper.data.formats.row import Row, Unreadable


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()
    return "_".join(words)


def columns_named(name: str, columns: Iterable[str]) -> list[str]:
    found = [column for column in columns if plain(column) == plain(name)]
    return [name] if name in found else found


def cell(row: Row, name: str, setting: str | None = None) -> Any:
    """`setting` names the column in the space. Without it, a missing cell is None."""
    if name in row.cells:
        return row.cells[name]
    found = columns_named(name, row.cells)
    if len(found) > 1:
        raise InputError(f'{row.where}: "{found[0]}" and "{found[1]}" could both be "{name}".')
    if not found and setting:
        raise InputError(
            f'{row.where}: no "{name}" field (found: {", ".join(row.cells)}). Set data.{setting}.'
        )
    return row.cells[found[0]] if found else None


def text_cell(row: Row, name: str, setting: str | None = None) -> str:
    return as_text(cell(row, name, setting), row.where, name)


def as_text(value: object, where: str, name: str) -> str:
    if isinstance(value, str):
        return str(value)
    if value is None or value != value:  # NaN is how pandas stores a missing cell.
        return ""
    if isinstance(value, int | float | Decimal) or hasattr(value, "isoformat"):
        return label(value)
    if isinstance(value, Unreadable):
        raise InputError(f'{where}: "{name}" {value.reason}.')
    kind = "an object" if isinstance(value, dict) else f"a {type(value).__name__} value"
    raise InputError(f'{where}: "{name}" must be text, and holds {kind}.')
