"""How a chat template ends the assistant's turn, which is what teaches a model to stop."""

import re
from os.path import commonprefix

from sweeper.data.chats.abilities import Abilities, example_calls, example_result, example_tool
from sweeper.data.chats.conversation import Message
from sweeper.data.chats.template import MARK, MARKED_ANSWER, QUESTION, Template

_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")


def shared_start(first: str, second: str) -> str:
    """What both texts begin with, short of a tag such as <|user|> that they only begin alike."""
    shared = commonprefix([first, second])  # noqa: RUF071 - these are not paths
    return shared if shared in (first, second) else _UNFINISHED_TAG.sub("", shared)


class Endings:
    """Found by rendering short chats, with and without a turn after the answer."""

    def __init__(self, template: Template, can: Abilities) -> None:
        tokenizer = template.tokenizer
        self._tags = [
            text
            for token in tokenizer.added_tokens_decoder.values()
            if (text := str(token).strip())
        ]
        at_end = template.attempt([QUESTION, MARKED_ANSWER]).rpartition(MARK)[2]
        further = template.attempt([QUESTION, MARKED_ANSWER, {"role": "user", "content": "\0"}])
        before_user = further.rpartition(MARK)[2].partition("\0")[0]

        closing = shared_start(at_end, before_user)
        if tokenizer.eos_token in closing:
            closing = closing[: closing.index(tokenizer.eos_token) + len(tokenizer.eos_token)]
        elif not closing.strip():  # gpt-oss closes the last turn with a token of its own.
            closing = at_end
        elif template.attempt([QUESTION]) == template.attempt([QUESTION], prompt=True):
            closing = self._through_first_tag(closing) or closing  # It opens a turn unasked.
        self._closing = closing.rstrip()
        self._epilogue = at_end[len(self._closing) :]  # such as Phi-3's end-of-text token

        # GLM closes no turn. The model stops by opening the user's turn, or a tool's.
        self._unwritten = self._unwritten_after_call = ""
        if not self._closing:
            self._unwritten = self._opening_tag(before_user) or tokenizer.eos_token
            messages = [QUESTION, example_calls("x", as_text=can.arguments_as_text)]
            called, answered = (
                template.attempt(messages + rest, tools=[example_tool()])
                for rest in ([], [example_result()])
            )
            before_result = answered[len(shared_start(called, answered)) :]
            self._unwritten_after_call = self._opening_tag(before_result) or self._unwritten

    @property
    def stop(self) -> str | None:
        """The token that ends a turn of text, if the tokenizer has it as one token."""
        ending = self._closing or self._unwritten
        return max((tag for tag in self._tags if ending.endswith(tag)), key=len, default=None)

    def closed(self, answer: str, message: Message) -> str:
        """What the template wrote for a last turn, ending with the token that stops it."""
        if self._closing:
            return answer.removesuffix(self._epilogue).rstrip()
        stop = self._unwritten_after_call if "tool_calls" in message else self._unwritten
        return answer if answer.endswith(stop) else answer + stop

    def _through_first_tag(self, text: str) -> str:
        ends = [text.index(tag) + len(tag) for tag in self._tags if tag in text]
        return text[: min(ends, default=0)]

    def _opening_tag(self, text: str) -> str:
        through = self._through_first_tag(text)
        return through if through.strip() in self._tags else ""
