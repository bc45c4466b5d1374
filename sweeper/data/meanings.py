"""Refuse a file whose shape would pass over a column that has a meaning, and give the choice."""

from sweeper.core.errors import InputError
from sweeper.data import columns as known
from sweeper.data.cells import cell, plain
from sweeper.data.chats.values import decoded
from sweeper.data.formats.row import Row, is_blank
from sweeper.data.reader import is_turns
from sweeper.data.shapes import Shape, Unclear, pair_columns, present, recognise
from sweeper.spec.data import DataSpec


class LabelledText(InputError):
    """A file of texts and their classes. `init` proposes the classifier."""

    def __init__(self, message: str, text: str = "", label: str = "") -> None:
        super().__init__(message)
        self.text = text
        self.label = label


class MeaningCheck:
    """The rows of a file may differ in their filled columns. Each such set is looked at once."""

    def __init__(self, first: Row, shape: Shape, spec: DataSpec) -> None:
        self._first = first
        self._shape = shape
        self._spec = spec
        self._seen: set[tuple[str, ...]] = set()
        self._is_asked_for = bool(spec.text or spec.completion or spec.messages)

    def check(self, row: Row) -> None:
        cells = row.cells.items()
        filled = tuple(name for name, value in cells if value is not None and not is_blank(value))
        if filled in self._seen:
            return
        self._seen.add(filled)
        if not self._is_asked_for and not self._shape.rejected:
            self._refuse_pairs(row, filled)
            self._refuse_classes(row, filled)
        self._refuse_other_shape(row, filled)

    def _refuse_pairs(self, row: Row, filled: tuple[str, ...]) -> None:
        trained = self._shape.trained
        supervised = {"messages": "messages", "text": "text"}.get(self._shape.kind, "completion")
        otherwise = f'To train on "{trained}" alone, set data.{supervised} to {trained}.'
        worse = [name for name in filled if known.OF_PAIRS.fullmatch(plain(name))]
        if pair := pair_columns(filled):
            raise InputError(
                f'{row.where}: the row has both "{trained}" and a preference pair. To train on the '
                f"pair, set data.chosen to {pair[0]} and data.rejected to {pair[1]}. {otherwise}"
            )
        if worse:
            raise InputError(
                f'{row.where}: "{worse[0]}" makes this look like preference data. To train on '
                f"pairs, set data.chosen and data.rejected to two columns of answers. {otherwise}"
            )
        answer = decoded(cell(row, trained)) if self._shape.kind == "messages" else None
        if answer and is_turns(answer) and "candidates" in answer[-1]:
            raise InputError(
                f"{row.where}: the last turn ranks several candidates, so this is preference data. "
                'Write the better and the worse one as "chosen" and "rejected" beside the turns.'
            )

    def _refuse_classes(self, row: Row, filled: tuple[str, ...]) -> None:
        if self._shape.kind == "text" and (labels := present(known.CLASSES, filled)):
            label = "label_text" if "label_text" in labels else labels[0]
            raise LabelledText(
                f'{row.where}: "{label}" looks like the class of each text. To teach it, set '
                f"data.prompt to text and data.completion to {label}. To train on the texts alone, "
                "set data.text to text.",
                "text",
                label,
            )

    def _refuse_other_shape(self, row: Row, filled: tuple[str, ...]) -> None:
        shape = self._shape
        try:
            own = recognise(filled, self._spec)
        except Unclear:
            return  # A row with an empty cell is counted where it is dropped.
        if own.given and not shape.given and shape.kind != "messages":
            raise InputError(
                f'{self._first.where}: no "{own.given[0]}" field, which {row.where} has. Give '
                "every row its prompt, or put each shape in a file of its own."
            )
        if present([own.trained], filled) and not present([shape.trained], filled):
            raise InputError(
                f'{row.where}: the row has "{own.trained}", where {self._first.where} has '
                f'"{shape.trained}". Put each shape in a file of its own, and list them in '
                "data.train, or name the columns to train on."
            )
