"""SQuAD's layout, in which an article has paragraphs, and a paragraph has questions."""

from collections.abc import Iterator

from sweeper.data.formats.row import Row

_LEVELS = ("paragraphs", "qas")


def unnested(row: Row) -> Iterator[Row]:
    """A row for each question, with its paragraph's and its article's cells. Others stay whole."""
    level = next((name for name in _LEVELS if _has_questions(row.cells.get(name), name)), None)
    if level is None:
        yield row
        return
    outer = {name: value for name, value in row.cells.items() if name != level}
    for inner in row.cells[level]:
        if inner.get("qas") != []:
            yield from unnested(Row(row.where, outer | inner))


def _has_questions(value: object, level: str) -> bool:
    needed = "qas" if level == "paragraphs" else "question"
    parts = value if isinstance(value, list) else []
    return bool(parts) and all(isinstance(each, dict) and needed in each for each in parts)
