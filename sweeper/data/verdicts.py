"""Whether a column marks each answer as good or bad, as in a file for KTO."""

from collections.abc import Iterable

from sweeper.core.errors import InputError
from sweeper.data.cells import cell, plain
from sweeper.data.formats.row import Row
from sweeper.data.shapes import Shape

_GOOD = ("true", "1", "1.0", "yes")
_BAD = ("false", "0", "0.0", "no")
_UNMARKED = ("", "none", "nan")
_FEW_ANSWERS = 10  # Fewer distinct ones, each met again and again, are classes.


def spelling(value: object) -> str:
    return str(value).strip().lower()


def is_bad(row: Row, column: str) -> bool:
    word = spelling(cell(row, column))
    if word not in (*_GOOD, *_BAD, *_UNMARKED):
        raise InputError(
            f'{row.where}: "{column}" marks good and bad answers, so it must be true, false, 1 or '
            f"0, and is {word[:40]!r}."
        )
    return word in _BAD


def marks_answers(column: str, shape: Shape, rows: Iterable[Row]) -> bool:
    """It goes by the whole file, since one that is sorted by class may begin with a single one."""
    if column == "kto_tag":
        return True
    words: set[str] = set()
    answers: set[str] = set()
    first_bad = ""
    count = 0
    for row in rows:
        word = spelling(cell(row, column))
        if word not in (*_GOOD, *_BAD, *_UNMARKED):
            return False
        words.add(word)
        count += 1
        if word in _BAD and not first_bad:
            first_bad = row.where
        if len(answers) < _FEW_ANSWERS:
            answers.add(str(cell(row, shape.trained)))
    if not first_bad:
        return bool(words & set(_GOOD))
    are_classes = len(answers) < _FEW_ANSWERS and count >= 3 * len(answers)
    is_kto_layout = shape.kind == "messages" or plain(shape.trained) == "completion"
    if is_kto_layout and not are_classes:
        return True
    if words <= {"0", "0.0", *_UNMARKED}:  # the first of several numbered classes
        return False
    raise InputError(
        f'{first_bad}: "{column}" could mark a bad answer, or be a class. To leave out the rows '
        f"where it is false or 0, set data.verdict to {column}. To train on every row, set "
        f"data.ignore to {column}."
    )
