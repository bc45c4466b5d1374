"""Tell from a file's columns what to train on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sweeper.data.cells import columns_named, plain
from sweeper.data.chats.reading import SYSTEM_COLUMNS
from sweeper.spec.schema import DataSpec
from sweeper.spec.template import parse_template

_CHATS = ("messages", "conversations", "conversation")
_VERTEX_CHAT, _VERTEX_PAIR = "contents", ("input_text", "output_text")
_PROMPTS = ("prompt", "question", "instruction")
_COMPLETIONS = ("completion", "answer", "output", "response")
ALPACA_INPUTS = ("input", "context")  # Rows of JSON may leave these out, the first row included.
_BESIDE_CHATS = [*SYSTEM_COLUMNS, "tools", "functions", "toolconfig", "chat_template_kwargs"]
_BESIDE_CHATS += ["schemaversion", "parallel_tool_calls"]  # These say nothing about the text.
Kind = Literal["text", "pair", "alpaca", "messages", "preference"]


class Unclear(Exception):
    """The columns do not say what to train on."""


@dataclass(frozen=True)
class Shape:
    """Which columns are given, and which is trained on."""

    kind: Kind
    trained: str  # the column
    given: tuple[str, ...] = ()  # the prompt's columns
    unused: tuple[str, ...] = ()
    rejected: str = ""  # the column of the answers that preference training is against

    def __str__(self) -> str:
        given = " and ".join(f'"{name}"' for name in self.given)
        text = f'the assistant\'s turns in "{self.trained}"' if self.kind == "messages" else ""
        if self.rejected:
            text = f'a preference for "{self.trained}" over "{self.rejected}"'
        text = (text or f'"{self.trained}"') + (f", given {given}" if given else "")
        return text + (f" (unused: {', '.join(self.unused)})" if self.unused else "")


def recognise(columns: Sequence[str], spec: DataSpec) -> Shape:
    kind, trained, given = _parts(columns, spec)
    shape = Shape(
        kind, trained, given, rejected=(spec.rejected or "rejected") if kind == "preference" else ""
    )
    unused = tuple(name.strip() for name in columns if plain(name) not in used(shape, spec))
    return replace(shape, unused=unused)


def used(shape: Shape, spec: DataSpec) -> set[str]:
    names = {"", *map(plain, (shape.trained, shape.rejected, *shape.given))}
    if shape.kind == "alpaca":
        names.update(ALPACA_INPUTS)
    return names.union(_BESIDE_CHATS) if shape.kind == "messages" or spec.chat else names


def is_header(cells: Sequence[str], spec: DataSpec) -> int:
    try:
        shape = recognise(cells, spec)
    except Unclear:
        return 0
    needed = (shape.trained, *shape.given[: 1 if shape.kind == "alpaca" else None])
    if not all(columns_named(name, cells) for name in needed):
        return 0
    return 2 if shape.given or shape.rejected or spec.text or spec.messages else 1


def _before_answers(
    present: Callable[[Sequence[str]], list[str]], spec: DataSpec
) -> tuple[str, ...]:
    """A pair's prompt columns. With none, the prompt is what its two answers begin with."""
    if spec.prompt_template:
        return tuple(
            dict.fromkeys(name for _, name in parse_template(spec.prompt_template) if name)
        )
    if named := spec.prompt or spec.messages:
        return (named,)
    found = present([*_PROMPTS, *_CHATS, "input"])[:1]
    return (*found, *present(ALPACA_INPUTS)) if found == ["instruction"] else tuple(found)


def _parts(columns: Sequence[str], spec: DataSpec) -> tuple[Kind, str, tuple[str, ...]]:
    def present(names: Sequence[str]) -> list[str]:
        return [name for name in names if columns_named(name, columns)]

    def only(names: list[str], setting: str) -> str:
        if len(names) > 1:
            raise Unclear(
                f'either "{names[0]}" or "{names[1]}" could be meant. Set data.{setting}.'
            )
        return names[0]

    if spec.text:
        return "text", spec.text, ()
    # A file that also has answers or whole chats is supervised, unless the space names a pair.
    is_supervised = spec.completion or spec.messages or present([*_COMPLETIONS, "messages"])
    if (
        spec.chosen
        or spec.rejected
        or (len(present(["chosen", "rejected"])) == 2 and not is_supervised)
    ):
        return "preference", spec.chosen or "chosen", _before_answers(present, spec)
    named = spec.prompt or spec.completion or spec.prompt_template
    if spec.messages or (not named and present(_CHATS)):
        return "messages", spec.messages or only(present(_CHATS), "messages"), ()
    prompts = [spec.prompt] if spec.prompt else present(_PROMPTS) or present(["input"])
    completions = [spec.completion] if spec.completion else present(_COMPLETIONS)
    if completions and spec.prompt_template:
        names = dict.fromkeys(name for _, name in parse_template(spec.prompt_template) if name)
        return "pair", only(completions, "completion"), tuple(names)
    if completions and prompts:
        prompt, completion = only(prompts, "prompt"), only(completions, "completion")
        if prompt == "instruction" and not spec.prompt:
            return "alpaca", completion, (prompt, *present(ALPACA_INPUTS))
        return "pair", completion, (prompt,)
    if not named and present(["text"]):
        return "text", "text", ()
    if not named and len(present(_VERTEX_PAIR)) == 2:
        return "pair", _VERTEX_PAIR[1], _VERTEX_PAIR[:1]
    if not named and present([_VERTEX_CHAT]):
        return "messages", _VERTEX_CHAT, ()
    raise Unclear(
        f"cannot tell which columns to train on (found: {', '.join(columns)[:300]}). "
        "Set data.prompt and data.completion, or data.text, or data.messages."
    )
