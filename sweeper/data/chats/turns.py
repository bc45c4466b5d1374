"""Write a conversation so that each trained turn follows the very prompt that the model will get.

A template may move the tools, drop earlier reasoning, or close the last turn differently. So a turn
is never looked for in the whole conversation's text. It is rendered as the last turn, after its own
generation prompt, and checked. Turns share a transcript while each prompt continues the text so
far.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from sweeper.core.errors import InputError
from sweeper.data.chats.abilities import Abilities
from sweeper.data.chats.adapting import adapt, has_reasoning
from sweeper.data.chats.conversation import Conversation, Message, is_written, passages
from sweeper.data.chats.endings import Endings, shared_start
from sweeper.data.chats.template import (
    MARK,
    MARKED_ANSWER,
    QUESTION,
    Template,
    TemplateFailure,
    with_reasoning_kept,
)
from sweeper.data.formats.row import Note
from sweeper.data.tokenizing import Tokenizer

_NUMBERED_MARK = re.compile(rf"{MARK}(\d+)x")
_CLOSING_TAG = re.compile(r"</\w+>|<\w+\|>|\[/\w+\]")


@dataclass
class Transcript:
    """The text of one example."""

    text: str = ""
    spans: list[tuple[int, int]] = field(default_factory=list)  # of the characters that are trained


class Transcriber:
    """Turns conversations into transcripts, with one tokenizer's chat template."""

    def __init__(
        self, tokenizer: Tokenizer, note: Note, substitute_stop: str | None = None
    ) -> None:
        self._substitute_stop = substitute_stop
        self._template, self._note = Template(tokenizer), note
        self._can = Abilities.of(self._template)
        self._endings = Endings(self._template, self._can)
        self.stop = self._endings.stop
        attempt = self._template.attempt
        self._prompts = attempt([QUESTION]) != attempt([QUESTION], prompt=True)

    def transcribe(self, chat: Conversation, is_full: Callable[[str], bool]) -> list[Transcript]:
        """Turns are left out from the first whose prompt `is_full`, as they would be cut off."""
        chat = adapt(chat, self._can, self._note)
        if not self.stop:
            self._note("no end-of-turn token in the chat template to teach stopping", chat.where)
        transcripts = [last := Transcript()]
        for place in (place for place, trained in enumerate(chat.trained) if trained):
            prompt, answer = self._turn(chat, place)
            if not prompt.startswith(last.text):
                transcripts.append(last := Transcript())
            last.text = prompt + answer
            last.spans.append((len(prompt), len(last.text)))
            if is_full(prompt):
                return self._with_the_rest(chat, transcripts)
        self._note_losses(chat, place, last.text)
        return self._with_the_rest(chat, transcripts)

    def _with_the_rest(self, chat: Conversation, transcripts: list[Transcript]) -> list[Transcript]:
        if (whole := self._template.render(chat)).startswith(transcripts[-1].text):
            transcripts[-1].text = whole
        return transcripts

    def _note_losses(self, chat: Conversation, last: int, text: str) -> None:
        """Of what is given. A template is right to drop the reasoning of earlier turns."""
        for message in chat.messages[: last + 1]:
            name = message.get("name", "") if message["role"] != "tool" else ""
            said = message["content"].rpartition("</think>")[2].strip()
            if not (is_written(said, text) and is_written(name, text)):
                self._note_loss(chat)

    def _note_loss(self, chat: Conversation) -> None:
        self._note("content that the chat template leaves out or rewrites", chat.where)

    def _turn(self, chat: Conversation, place: int) -> tuple[str, str]:
        """The prompt and the answer, once it is sure that the answer is this turn and no other."""
        before, message = chat.messages[:place], chat.messages[place]
        prompt, answer = self._divide(chat, before, message)
        if "</think>" in message["content"] and not _holds(answer, message):
            message = with_reasoning_kept(message)
            prompt, answer = self._divide(chat, before, message)
        own = passages(chat.messages[place])
        whole = all(is_written(passage, answer) for passage in own)
        if not whole:
            self._note_loss(chat)
        if not whole or any(passage in answer for other in before for passage in passages(other)):
            # The text may only be rewritten, or quote another turn. Marks settle it.
            _, marked = self._divide(chat, _marked(before), _marked([message], place)[0])
            if set(_NUMBERED_MARK.findall(marked)) != {str(place)}:
                raise _cannot_find(chat, place)
        return prompt, self._with_learnable_stop(self._endings.closed(answer, message), chat)

    def _with_learnable_stop(self, answer: str, chat: Conversation) -> str:
        """Prompts stay as the template writes them, so any copy of the tokenizer serves later."""
        if not (self._substitute_stop and self.stop and answer.endswith(self.stop)):
            return answer
        self._note(
            f"turns that are trained to end with {self._substitute_stop}, as the model never "
            f"learnt {self.stop} and an adapter cannot teach it",
            chat.where,
        )
        return answer.removesuffix(self.stop) + self._substitute_stop

    def _divide(self, chat: Conversation, before: list[Message], turn: Message) -> tuple[str, str]:
        prompt, through = self._prompt(chat, before), self._render(chat, [*before, turn])
        if through.startswith(prompt):
            return prompt, through[len(prompt) :]
        # The earlier turns may be written differently, so only what follows them is compared.
        marked = before if _NUMBERED_MARK.search(prompt) else _marked(before)
        texts = self._prompt(chat, marked), self._render(chat, [*marked, turn])
        shared = [mark[0] for mark in _NUMBERED_MARK.finditer(texts[0]) if mark[0] in texts[1]]
        opening, written = (text.rpartition(shared[-1])[2] if shared else text for text in texts)
        header = shared_start(opening, written)
        prefill, answer = opening[len(header) :], written[len(header) :]
        if not prompt.endswith(prefill) or (before and not shared):
            raise _cannot_find(chat, len(before))
        # A prompt may hold an empty block of reasoning, to say that the model is to answer at once.
        closes = _CLOSING_TAG.search(prefill)
        if closes and not has_reasoning(turn) and closes[0] not in answer:
            return prompt, answer
        return prompt.removesuffix(prefill), answer

    def _prompt(self, chat: Conversation, before: list[Message]) -> str:
        """What a server sends. A template with no generation prompt adds its turn's opening."""
        served = ""
        with suppress(TemplateFailure):  # Some refuse to open a turn after the assistant's own.
            if before:
                served = self._template.render(replace(chat, messages=before), prompt=True)
        if served and self._prompts:
            return served
        opened = self._render(chat, [*before, MARKED_ANSWER]).rpartition(MARK)[0]
        # Mistral's templates write the system prompt only while the user's turn is the last.
        return opened if opened.startswith(served) else served

    def _render(self, chat: Conversation, messages: list[Message]) -> str:
        return self._template.render(replace(chat, messages=messages))


def _holds(text: str, message: Message) -> bool:
    return all(is_written(passage, text) for passage in passages(message))


def _marked(messages: list[Message], first: int = 0) -> list[Message]:
    """Each message with its number in its text, and in the name of each function that it calls."""
    marked = []
    for place, message in enumerate(map(dict, messages), first):
        mark, text = f"{MARK}{place}x", message["content"]
        if text.strip():
            # Templates test how a text begins and ends, and drop what comes before </think>.
            middle = (len(text) + text.rfind("</think>") + len("</think>")) // 2
            middle = middle if "</think>" in text else len(text) // 2
            message["content"] = text[:middle] + mark + text[middle:]
        if calls := message.get("tool_calls"):
            functions = [
                call["function"] | {"name": call["function"]["name"] + mark} for call in calls
            ]
            message["tool_calls"] = [
                call | {"function": function}
                for call, function in zip(calls, functions, strict=True)
            ]
        marked.append(message)
    return marked


def _cannot_find(chat: Conversation, place: int) -> InputError:
    return InputError(
        f"{chat.where}: cannot tell turn {place + 1} from the others in what the chat template "
        "writes. Set data.chat_template to one that writes each turn after the one before."
    )
