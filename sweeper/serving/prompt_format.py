"""What training put around a user's words, found by passing marks through the very same code."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from jinja2 import TemplateError

from sweeper.core.errors import InputError
from sweeper.data.bodies import Body, Preference, Text
from sweeper.data.texts import OpenFile, open_files
from sweeper.data.tokenizing import Tokenizer
from sweeper.spec.data import DataSpec

_SYSTEM, _FIRST, _ANSWER, _LAST = (f"xq{name}qx" for name in ("system", "first", "answer", "last"))
_ROWS = 64  # that show which columns vary


@dataclass(frozen=True)
class Turns:
    """A chat template, as the text before and between a conversation's messages."""

    opening: str  # before the first user's message, without a system prompt
    before_system: str
    after_system: str  # up to the first user's message
    before_answer: str  # an earlier one
    after_answer: str  # up to the next user's message
    closing: str  # after the last user's message


@dataclass(frozen=True)
class PromptFormat:
    """Without `turns` it is a plain prompt, which knows only the last message."""

    before: str = ""  # a user's words
    after: str = ""
    turns: Turns | None = None
    system: str | None = None  # that every trained prompt has
    is_text: bool = False  # The rows have no prompt at all.

    @classmethod
    def of(cls, data: DataSpec, tokenizer: Tokenizer, prompts: list[str]) -> "PromptFormat":
        """`prompts` are some of the trained ones, as text."""
        file = open_files(data)[0]
        if file.shape.kind == "text":
            return cls(is_text=True)
        found = cls(*_around_words(file))
        if not file.shape.is_chat:
            return found
        turns = _turns(tokenizer)
        systems = {_system_in(prompt, turns) for prompt in prompts}
        return replace(found, turns=turns, system=systems.pop() if len(systems) == 1 else None)

    @property
    def opening(self) -> str:
        """Of a conversation that brings no system prompt."""
        if not self.turns:
            return ""
        if self.system is None:
            return self.turns.opening
        return self.turns.before_system + self.system + self.turns.after_system

    @property
    def is_the_templates_own(self) -> bool:
        """The model's chat template gives it with no help."""
        return bool(
            self.turns and self.opening == self.turns.opening and not self.before + self.after
        )

    def could_give(self, prompt: str) -> bool:
        closing = self.turns.closing if self.turns else ""
        return self.is_text or prompt.endswith(self.after + closing)


def _around_words(file: OpenFile) -> tuple[str, str]:
    """Nothing, unless the prompt is made of just one column that varies."""
    rows = [item.cells for item in islice(file.items(), _ROWS)]
    texts = {k: {row.get(k) or "" for row in rows} for k in rows[0] if _is_text(k, rows)}
    optional = {
        name: "" for name, own in texts.items() if "" in own and name not in file.shape.given[:1]
    }
    found = []
    for name in (name for name, own in texts.items() if len(own) > 1 and name not in optional):
        with suppress(InputError):  # Such a column holds no words of the user's.
            blank = {
                k: v
                for k, v in optional.items()
                if k not in (file.shape.trained, file.shape.rejected)
            }
            asked = _asked(file.first_with(blank | {name: _LAST}))
            found += [asked.split(_LAST)] if _LAST in asked else []
    if len(found) != 1 or len(found[0]) != 2:
        return "", ""
    return found[0][0], found[0][1]


def _is_text(column: str, rows: list[dict[str, object]]) -> bool:
    return all(isinstance(row.get(column), str | int | float | None) for row in rows)


def _asked(body: Body) -> str:
    body = body.chosen if isinstance(body, Preference) else body
    if isinstance(body, Text):
        return body.prompt
    return next((t["content"] for t in reversed(body.messages) if t["role"] == "user"), "")


def _turns(tokenizer: Tokenizer) -> Turns:
    def written(*messages: tuple[str, str]) -> str:
        turns = [{"role": role, "content": content} for role, content in messages]
        return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)

    opening, _, closing = written(("user", _LAST)).partition(_LAST)
    between = written(("user", _FIRST), ("assistant", _ANSWER), ("user", _LAST))
    before_answer, _, after_answer = _between(between, _FIRST, _LAST).partition(_ANSWER)
    system = [opening, "\n\n"]  # where a template without that role would have it
    with suppress(TemplateError):
        head = written(("system", _SYSTEM), ("user", _LAST)).partition(_LAST)[0]
        system = head.split(_SYSTEM, 1) if _SYSTEM in head else system
    return Turns(opening, system[0], system[1], before_answer, after_answer, closing)


def _between(text: str, start: str, end: str) -> str:
    return text.partition(start)[2].partition(end)[0]


def _system_in(prompt: str, turns: Turns) -> str | None:
    if not prompt.startswith(turns.before_system) or turns.before_system == turns.opening:
        return None
    system, found, _ = prompt.removeprefix(turns.before_system).partition(turns.after_system)
    return system if found else None
