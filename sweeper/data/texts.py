"""From a row's cells to the text that is given and the text that is trained on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from string import Formatter

from sweeper.data.rows import Row, read_rows
from sweeper.errors import InputError
from sweeper.knobs import label
from sweeper.spec.schema import DataSpec

_PROMPTS = ("prompt", "question", "instruction")
_COMPLETIONS = ("completion", "answer", "output", "response")


@dataclass(frozen=True)
class Text:
    prompt: str
    completion: str


def read_texts(path: Path, spec: DataSpec) -> Iterator[Text]:
    read = None
    for row in read_rows(path, spec.encoding):
        read = read or _recognise(row, spec)
        yield read(row)
    if read is None:
        raise InputError(f"{path.name} has no rows.")


def check_first_rows(spec: DataSpec) -> None:
    """Catch a wrong column or format at once, before anything slow starts."""
    for path in (spec.train, spec.eval):
        if isinstance(path, Path):
            next(read_texts(path, spec))


def _recognise(first: Row, spec: DataSpec) -> Callable[[Row], Text]:
    def known(names: tuple[str, ...]) -> str | None:
        return next((name for name in names if _column(first, name) is not None), None)

    prompt, completion = spec.prompt or known(_PROMPTS), spec.completion or known(_COMPLETIONS)
    named = spec.prompt or spec.completion or spec.prompt_template
    if spec.text or (not named and not (prompt and completion) and known(("text",))):
        return lambda row: Text("", _cell(row, spec.text or "text", "text"))
    if not completion or not (prompt or spec.prompt_template):
        raise InputError(
            f"{first.where}: cannot tell which columns to train on (found: {_found(first)}). "
            "Set data.prompt and data.completion, or data.text."
        )
    template = _parse_template(spec.prompt_template) if spec.prompt_template else None

    def read_prompt(row: Row) -> str:
        if template:
            cells = ("" if f is None else _cell(row, f, "prompt_template") for _, f in template)
            return "".join(text + cell for (text, _), cell in zip(template, cells, strict=True))
        text = _cell(row, str(prompt), "prompt")
        if prompt != "instruction" or spec.prompt:
            return text
        given = _cell(row, "input", "prompt") if _column(row, "input") else ""
        return f"{text}\n\n{given}\n\n" if given.strip() else f"{text}\n\n"

    return lambda row: Text(read_prompt(row), _cell(row, completion, "completion"))


def _parse_template(template: str) -> list[tuple[str, str | None]]:
    """Pairs of literal text and the column that follows it. A name is never evaluated."""
    advice = "Write a column as {name}, and a literal brace twice."
    try:
        parts = list(Formatter().parse(template))
    except ValueError as error:
        raise InputError(f"data.prompt_template: {error}. {advice}") from None
    if any(rule or cast for *_, rule, cast in parts) or not any(part[1] for part in parts):
        raise InputError(f"data.prompt_template must name plain columns. {advice}")
    return [(text, column) for text, column, *_ in parts]


def _column(row: Row, name: str) -> str | None:
    if name in row.cells:
        return name
    return next((it for it in row.cells if it.strip().casefold() == name.strip().casefold()), None)


def _cell(row: Row, name: str, setting: str) -> str:
    if (column := _column(row, name)) is None:
        raise InputError(
            f'{row.where}: no "{name}" field (found: {_found(row)}). Set data.{setting}.'
        )
    value = row.cells[column]
    if isinstance(value, list | dict):
        raise InputError(f'{row.where}: "{name}" must be text, and holds a list or an object.')
    text = "" if value is None else label(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f'{row.where}: "{name}" holds half of a \\u surrogate pair.') from None
    return text


def _found(row: Row) -> str:
    return ", ".join(row.cells)
