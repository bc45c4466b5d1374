"""From a row's cells to what is given and what is trained on."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from sweeper.data.cells import cell, plain, text_cell
from sweeper.data.conversation import Conversation, listed, read_conversation
from sweeper.data.formats import read_rows
from sweeper.data.formats.row import Note, Row
from sweeper.data.shapes import ALPACA_INPUTS, Shape, Unclear, is_header, recognise, used
from sweeper.errors import InputError
from sweeper.spec.schema import DataSpec
from sweeper.spec.sources import Source
from sweeper.spec.template import parse_template

_MOST_STRAYS = 5  # names of unused fields to warn of


@dataclass(frozen=True)
class Text:
    where: str
    prompt: str
    completion: str


def open_source(
    source: Source, spec: DataSpec, note: Note = lambda *_: None
) -> tuple[Shape, Iterator[Text | Conversation]]:
    """The first row decides the shape."""
    rows = (it for it in read_rows(source, spec, partial(is_header, spec=spec)) if it.cells)
    if (first := next(rows, None)) is None:
        raise InputError(f"{Path(source).name} has no rows.")
    try:
        shape = recognise(list(first.cells), spec)
    except Unclear as cause:
        raise InputError(f"{first.where}: {cause}") from None
    if spec.chat and shape.kind == "text":
        raise InputError(f"{first.where}: data.chat needs a prompt and a completion, not one text.")
    template = parse_template(spec.prompt_template) if spec.prompt_template else []
    known = used(shape, spec) | set(map(plain, first.cells))

    def items() -> Iterator[Text | Conversation]:
        for row in chain([first], rows):
            item = _read(row, shape, template, spec.chat)
            strays = [name for name in row.cells if plain(name) not in known]
            if isinstance(item, Conversation):
                strays += item.unused
                empty = any(m["role"] == "user" and not m["content"].strip() for m in item.messages)
            else:
                empty = bool(shape.given) and not item.prompt.strip()
            if empty:
                note("an empty prompt", row.where)
            for name in strays:
                if name in named or len(named) < _MOST_STRAYS:
                    named.add(name)
                    note(f'a field "{name}" that is not used', row.where)
            yield item

    named: set[str] = set()
    return shape, items()


def check_first_rows(spec: DataSpec) -> None:
    """Catch a file's wrong column or format at once, before anything slow starts."""
    for part in filter(None, (spec, spec.held_out())):
        for source in part.train:
            if isinstance(source, Path) and source.is_file():
                next(open_source(source, part)[1])


def _read(
    row: Row, shape: Shape, template: list[tuple[str, str | None]], chat: bool
) -> Text | Conversation:
    if shape.kind == "text":
        return Text(row.where, "", text_cell(row, shape.trained, "text"))
    if shape.kind == "messages":
        turns = listed(cell(row, shape.trained, "messages"), row.where, shape.trained)
        return read_conversation(row, [], turns)
    if template:
        prompt = "".join(
            text + (text_cell(row, name, "prompt_template") if name else "")
            for text, name in template
        )
    elif _is_turns(given := cell(row, shape.given[0], "prompt")):  # TRL's conversational pairs
        taught = cell(row, shape.trained, "completion")
        taught = taught if _is_turns(taught) else [{"role": "assistant", "content": taught}]
        return read_conversation(row, given, taught)
    else:
        prompt = text_cell(row, shape.given[0], "prompt")
    if shape.kind == "alpaca":
        inputs = filter(str.strip, (text_cell(row, name) for name in ALPACA_INPUTS))
        prompt = "\n\n".join([prompt, *inputs]) + ("" if chat else "\n\n")
    completion = text_cell(row, shape.trained, "completion")
    if not chat:
        return Text(row.where, prompt, completion)
    question, answer = (
        {"role": "user", "content": prompt},
        {"role": "assistant", "content": completion},
    )
    return read_conversation(row, [question], [answer])


def _is_turns(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
