"""From a row's cells to what is given and what is trained on."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from sweeper.data.cells import cell, text_cell
from sweeper.data.conversation import Conversation, listed, read_conversation
from sweeper.data.formats import read_rows
from sweeper.data.formats.row import Row
from sweeper.data.shapes import Shape, Unclear, is_header, recognise
from sweeper.errors import InputError
from sweeper.spec.schema import DataSpec
from sweeper.spec.sources import Source
from sweeper.spec.template import parse_template


@dataclass(frozen=True)
class Text:
    where: str
    prompt: str
    completion: str


def open_source(source: Source, spec: DataSpec) -> tuple[Shape, Iterator[Text | Conversation]]:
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
    return shape, (_read(row, shape, template, spec.chat) for row in chain([first], rows))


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
        inputs = filter(str.strip, (text_cell(row, name) for name in shape.given[1:]))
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
