"""Whether a column marks each answer as good or bad, as in a file for KTO."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from sweeper.core.errors import InputError
from sweeper.data.cells import cell, plain
from sweeper.data.formats.row import Row
from sweeper.data.shapes import Shape

_WORDS = {"true": True, "yes": True, "false": False, "no": False}
_NUMBERS = {1.0: True, 0.0: False}
_FEW_ANSWERS = 10  # Fewer distinct ones, each met again and again, are classes.
_MOST_ODD = 0.2  # of the cells, that may be slips of the pen in a column of marks
_SURELY_NOT = 100  # rows with no mark at all, after which the rest of the file is not read


def spelling(value: object) -> str:
    return str(value).strip().lower()


def _mark(value: object) -> bool | None:
    """True for a good answer, False for a bad one, and None if the value is neither."""
    with suppress(ValueError):
        return _NUMBERS.get(float(spelling(value)))
    return _WORDS.get(spelling(value))


def is_bad(row: Row, column: str) -> bool:
    value = cell(row, column)
    if value is not None and _mark(value) is None:
        raise InputError(
            f'{row.where}: "{column}" marks good and bad answers, so it must be true, false, 1 or '
            f"0, and is {str(value)[:40]!r}. If it is no such mark, set data.ignore to {column}."
        )
    return _mark(value) is False


def marks_answers(column: str, shape: Shape, rows: Iterable[Row]) -> bool:
    """It goes by the whole file, since one that is sorted by class may begin with a single one."""
    if column == "kto_tag":
        return True
    marks: Counter[bool | None] = Counter()
    answers: set[str] = set()
    first_bad: Row | None = None
    for row in rows:
        if (value := cell(row, column)) is None:
            continue
        marks[_mark(value)] += 1
        if marks[None] == marks.total() == _SURELY_NOT:
            return False
        if not first_bad and _mark(value) is False:
            first_bad = row
        if len(answers) < _FEW_ANSWERS:
            answers.add(str(cell(row, shape.trained)))
    if marks[None] > _MOST_ODD * marks.total():
        return False
    if not first_bad:
        return not marks[None]
    are_classes = len(answers) < _FEW_ANSWERS and marks.total() >= 3 * len(answers)
    is_kto_layout = shape.kind == "messages" or plain(shape.trained) == "completion"
    if is_kto_layout and not are_classes:
        return True
    if not marks[True] and spelling(cell(first_bad, column)) not in _WORDS:
        return False  # the first of several numbered classes
    raise InputError(
        f'{first_bad.where}: "{column}" could mark a bad answer, or be a class. To leave out the '
        f"rows where it is false or 0, set data.verdict to {column}. To train on every row, set "
        f"data.ignore to {column}."
    )
