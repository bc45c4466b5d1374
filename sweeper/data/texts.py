"""From a row's cells to what is given and what is trained on."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from sweeper.core.errors import InputError
from sweeper.core.files import Json
from sweeper.core.knob import label
from sweeper.data import preferences
from sweeper.data.bodies import Body, Preference, Text
from sweeper.data.cells import as_text, cell, plain, text_cell
from sweeper.data.chats.conversation import Conversation, as_json
from sweeper.data.chats.reading import read_conversation, role_of, unused_keys
from sweeper.data.chats.values import decoded, listed
from sweeper.data.formats import read_rows
from sweeper.data.formats.row import MOST_CHARACTERS, Note, Row, is_blank, too_long
from sweeper.data.shapes import ALPACA_INPUTS, Shape, Unclear, is_header, recognise, used
from sweeper.spec.schema import DataSpec
from sweeper.spec.sources import Source
from sweeper.spec.template import parse_template

_MOST_STRAYS = 5  # names of unused fields to warn of
_UNUSED_PAIR = "a chosen and a rejected answer that are not used. For DPO, set data.chosen"
_VERDICTS = ("label", "kto_tag")  # TRL's and LLaMA-Factory's
# Columns that number the rows. They change when a file is saved again, so the split ignores them.
_NUMBERING = re.compile(r"|id|idx|index|uuid|row|unnamed:.*|index_level_\d+")


@dataclass(frozen=True)
class Item:
    """A row, as the space says to read it."""

    where: str
    body: Body
    content: bytes  # equal for rows that give the same text, under any tokenizer
    identity: bytes  # of the row's cells, whatever the space makes of them
    marked_bad: bool
    cells: Json


def open_source(
    source: Source, spec: DataSpec, note: Note = lambda *_: None
) -> tuple[Shape, Iterator[Item]]:
    """The first row decides the shape."""
    rows = (row for row in read_rows(source, spec, partial(is_header, spec=spec)) if row.cells)
    if (first := next(rows, None)) is None:
        raise InputError(f"{Path(source).name} has no rows.")
    try:
        reader = _Reader(first, spec, note)
    except Unclear as cause:
        raise InputError(f"{first.where}: {cause}") from None
    if spec.chat and reader.shape.kind == "text":
        raise InputError(f"{first.where}: data.chat needs a prompt and a completion, not one text.")
    usual = None  # how the file reads with no settings, which is the same under all of them
    with suppress(Unclear):
        usual = _Reader(first, DataSpec(), lambda *_: None)

    def item(row: Row) -> Item:
        body = reader.read(row)
        content = _content(body, row.where)
        identity = _identity(row, usual, content if reader.reads_like(usual) else None)
        return Item(row.where, body, content, identity, reader.is_marked_bad(row), row.cells)

    return reader.shape, map(item, chain([first], rows))


def check_first_rows(spec: DataSpec) -> list[Shape]:
    """Catch a file's wrong column or format at once, before anything slow starts."""
    shapes = []
    for part in filter(None, (spec, spec.held_out())):
        for source in part.train:
            if isinstance(source, Path) and source.is_file():
                shape, items = open_source(source, part)
                next(items)
                shapes.append(shape)
    return shapes


class _Reader:
    """Reads every row of a source in the shape that its first row has."""

    def __init__(self, first: Row, spec: DataSpec, note: Note) -> None:
        shape = recognise(list(first.cells), spec)
        has_pairs = {"chosen", "rejected"} <= set(map(plain, shape.unused))
        if has_pairs and shape.kind == "messages" and _ends_unanswered(first, shape.trained):
            # In Axolotl's form of pairs, the messages are only the prompt.
            spec = spec.model_copy(update={"chosen": "chosen", "messages": shape.trained})
            shape = recognise(list(first.cells), spec)
        self._passes_over_pairs = has_pairs and not shape.rejected
        self._template = parse_template(spec.prompt_template) if spec.prompt_template else []
        self._chat, self._note = spec.chat, note
        if shape.rejected and any(map(_is_chat, first.cells.values())):
            # The columns that go beside a chat, such as `system`, are then read too.
            shape = recognise(list(first.cells), spec := spec.model_copy(update={"chat": True}))
        self.used = used(shape, spec)
        self._verdicts = [
            name for name in _VERDICTS if name not in self.used and shape.kind != "text"
        ]
        self._has_history = bool(shape.given) and "history" not in self.used
        self._known = self.used | set(map(plain, first.cells))
        self._strays: set[str] = set()
        unused = (name for name in shape.unused if not self._reads(first, plain(name)))
        self.shape = replace(shape, unused=tuple(unused))

    def reads_like(self, other: "_Reader | None") -> bool:
        return bool(other and other.shape == self.shape and not (self._template or self._chat))

    def is_marked_bad(self, row: Row) -> bool:
        return any(_verdict(cell(row, name)) == "false" for name in self._verdicts)

    def _reads(self, row: Row, name: str) -> bool:
        """Whether a column beside the shape's own means something in this row."""
        if name == "history":
            return self._has_history and _is_pairs(decoded(cell(row, name)))
        if name == "context" and self.shape.kind == "messages":
            turns = decoded(cell(row, self.shape.trained))
            return _is_turns(turns) and "author" in turns[0]
        return name in self._verdicts and _verdict(cell(row, name)) in ("true", "false")

    def read(self, row: Row) -> Body:
        whole = (
            self._preference(row) if self.shape.rejected else self._body(row, self.shape.trained)
        )
        body = whole.chosen if isinstance(whole, Preference) else whole
        if isinstance(body, Conversation):
            empty = any(
                turn["role"] == "user" and is_blank(turn["content"]) for turn in body.messages
            )
        else:
            empty = bool(self.shape.given) and is_blank(body.prompt)
        if empty:
            self._note("an empty prompt", row.where)
        if self._passes_over_pairs:
            self._note(_UNUSED_PAIR, row.where)
        strays = (name for name in row.cells if plain(name) not in self._known)
        self._note_strays(row, [name for name in strays if not self._reads(row, plain(name))])
        return whole

    def _preference(self, row: Row) -> Preference:
        columns = self.shape.trained, self.shape.rejected
        answers = [
            preferences.turns_or_text(cell(row, name, key))
            for name, key in zip(columns, ("chosen", "rejected"), strict=True)
        ]
        given = cell(row, self.shape.given[0], "prompt") if self.shape.given else None
        given = preferences.turns_or_text(given)
        if _is_turns(given) or any(isinstance(answer, list | dict) for answer in answers):
            chosen, rejected = map(preferences.as_turns, answers)
            before = chosen[: (count := preferences.common_turns(chosen, rejected))]
            # Whole chats repeat the prompt, even beside a column that has it too.
            if self.shape.given and "user" not in map(role_of, before):
                if self._template or not _is_turns(given):
                    given = [{"role": "user", "content": self._prompt(row)}]
                before = preferences.with_prompt(before, given)
            return Preference(
                *(self._conversation(row, before, t[count:]) for t in (chosen, rejected))
            )
        if self.shape.given:
            return Preference(*(self._body(row, name) for name in columns))
        return preferences.split_texts(*(text_cell(row, name) for name in columns))

    def _note_strays(self, row: Row, names: list[str]) -> None:
        for name in names:
            if name in self._strays or len(self._strays) < _MOST_STRAYS:
                self._strays.add(name)
                self._note(f'a field "{name}" that is not used', row.where)

    def _body(self, row: Row, trained: str) -> Text | Conversation:
        shape = replace(self.shape, trained=trained)
        if shape.kind == "text":
            return Text("", text_cell(row, shape.trained, "text"))
        if shape.kind == "messages":
            turns = listed(cell(row, shape.trained, "messages"), row.where, shape.trained)
            return self._conversation(row, [], turns)
        if not self._template and _is_turns(given := cell(row, shape.given[0], "prompt")):
            taught = cell(row, shape.trained, "completion")  # TRL's conversational pairs
            taught = taught if _is_turns(taught) else [{"role": "assistant", "content": taught}]
            return self._conversation(row, given, taught)
        prompt, completion = self._prompt(row), text_cell(row, shape.trained, "completion")
        history = decoded(cell(row, "history")) if self._reads(row, "history") else []
        earlier = [as_text(text, row.where, "history") for pair in history for text in pair]
        if not self._chat:
            return Text("\n\n".join([*earlier, prompt]), completion)
        texts = enumerate([*earlier, prompt, completion])
        turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in texts]
        return self._conversation(row, [], turns)

    def _prompt(self, row: Row) -> str:
        if self._template:
            return "".join(
                text + (text_cell(row, name, "prompt_template") if name else "")
                for text, name in self._template
            )
        prompt = text_cell(row, self.shape.given[0], "prompt")
        if self.shape.kind == "alpaca" or (
            self.shape.rejected and self.shape.given[0] == "instruction"
        ):
            inputs = filter(str.strip, (text_cell(row, name) for name in ALPACA_INPUTS))
            return "\n\n".join([prompt, *inputs]) + ("" if self._chat else "\n\n")
        return prompt

    def _conversation(self, row: Row, given: list[Any], taught: list[Any]) -> Conversation:
        conversation = read_conversation(row, given, taught, self._note)
        self._note_strays(row, unused_keys([*given, *taught]))
        return conversation


def _is_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_chat(value: object) -> bool:
    return isinstance(found := preferences.turns_or_text(value), dict) or _is_turns(found)


def _ends_unanswered(row: Row, column: str) -> bool:
    turns = decoded(cell(row, column))
    return _is_turns(turns) and role_of(turns[-1]) in ("user", "tool")


def _is_pairs(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(pair, list) and len(pair) == 2 for pair in value
    )


def _verdict(value: object) -> str:
    return str(value).strip().lower()


def _content(body: Body, where: str) -> bytes:
    if isinstance(body, Preference):
        return _content(body.chosen, where) + b"\0" + _content(body.rejected, where)
    if isinstance(body, Text):
        text = f"{body.prompt}\0{body.completion}"
    else:
        turns = [
            [message["role"], message["content"], message.get("reasoning_content")]
            + [call["function"] for call in message.get("tool_calls", [])]
            for message in body.messages
        ]
        text = as_json([turns, body.tools])
    if len(text) > MOST_CHARACTERS:
        raise too_long(where)
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: the row holds half of a \\u surrogate pair.") from None


def _identity(row: Row, usual: _Reader | None, usual_content: bytes | None) -> bytes:
    """The row as it reads with no settings, and then its other cells in order of name."""
    if usual and usual_content is None:
        with suppress(InputError):
            usual_content = _content(usual.read(row), row.where)
    read = usual.used if usual and usual_content else set()
    others = sorted(
        (name, ascii(value) if isinstance(value, list | dict) else label(value))
        for written, value in row.cells.items()
        if (name := plain(written)) not in read and not _NUMBERING.fullmatch(name)
        if value is not None and not is_blank(value)
    )
    return (usual_content or b"") + (ascii(others).encode() if others else b"")
