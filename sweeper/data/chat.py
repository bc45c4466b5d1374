"""Render a conversation with a chat template, and find the assistant's turns in the text.

Few templates mark those turns. So each is found by rendering the conversation up to it and through
it. What a template has no place for is found by trying it once, and is then written as plain text.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from sweeper.data.conversation import Conversation, Message
from sweeper.data.formats.row import Note
from sweeper.errors import InputError

_MARK = "zq7mark"
_FAILURES = (TemplateError, TypeError, ValueError, LookupError)
# Some templates write the day's date, which would change the tokens every night.
_DAY = datetime(2025, 1, 1)
_ASKS, _ANSWERS = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
_MARKED = {"role": "assistant", "content": _MARK}


class ChatTemplate:
    def __init__(self, tokenizer: Any, note: Note) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                f"The data is chats, and {tokenizer.name_or_path} has no chat template. Use the "
                "model's instruct version, or set data.chat_template to a Jinja template's file."
            )
        self._tokenizer, self._note = tokenizer, note
        plain = self.render(Conversation("data.chat_template", [_ASKS, _MARKED], []))
        if _MARK not in plain:
            raise InputError("The chat template leaves out the assistant's turns.")
        self._prompts = self._render([_ASKS], [], True) != self._render([_ASKS], [])
        self._closing = self._first_closing(plain.rpartition(_MARK)[2])
        self._learn_what_it_writes()

    def _first_closing(self, after_turn: str) -> str:
        specials = (str(it) for it in self._tokenizer.added_tokens_decoder.values())
        ends = [
            after_turn.index(it) + len(it) for it in specials if it.strip() and it in after_turn
        ]
        self._has_stop = bool(ends)
        return after_turn[: min(ends)] if ends else after_turn

    def _learn_what_it_writes(self) -> None:
        def writes(messages: list[Message], tool: str | None = None) -> bool:
            schema = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
            function = {"name": tool, "description": "d", "parameters": schema}
            with suppress(*_FAILURES):
                tools = [{"type": "function", "function": function}] if tool else []
                return _MARK in self._render(messages, tools)
            return False

        def calling(value: str) -> Message:
            function = {"name": "f", "arguments": {"x": value}}
            call = {"type": "function", "id": "call00001", "function": function}
            return {"role": "assistant", "content": "", "tool_calls": [call]}

        self._writes_system = writes([{"role": "system", "content": _MARK}, _ASKS, _ANSWERS])
        self._writes_tools = writes([_ASKS, _ANSWERS], _MARK)
        self._writes_calls = writes([_ASKS, calling(_MARK)], "f")
        result = {"role": "tool", "content": _MARK, "name": "f", "tool_call_id": "call00001"}
        call = calling("x") if self._writes_calls else _ANSWERS
        self._writes_results = writes([_ASKS, call, result, _ANSWERS], "f")

    def adapt(self, chat: Conversation) -> Conversation:
        """With whatever this template would drop written into the turns as text."""
        messages, trained = [self._adapted(it, chat.where) for it in chat.messages], chat.trained
        if chat.tools and not self._writes_tools:
            self._lacks("tool definitions", "the system turn", chat.where)
            listing = "\n".join(["<tools>", *map(_json, chat.tools), "</tools>"])
            if messages[0]["role"] == "system":
                messages[0]["content"] += f"\n\n{listing}"
            else:
                messages.insert(0, {"role": "system", "content": listing})
                trained = [False, *trained]
        roles = [message["role"] for message in messages[:2]]
        if roles == ["system", "user"] and not self._writes_system:
            self._lacks("a system turn", "the first user turn", chat.where)
            system, trained = messages.pop(0), trained[1:]
            messages[0]["content"] = f"{system['content']}\n\n{messages[0]['content']}"
        return replace(
            chat, messages=messages, trained=trained, tools=chat.tools * self._writes_tools
        )

    def _adapted(self, message: Message, where: str) -> Message:
        message = dict(message)
        if "tool_calls" in message and not self._writes_calls:
            self._lacks("tool calls", "the assistant's turn", where)
            calls = (_json(call["function"]) for call in message.pop("tool_calls"))
            texts = [message["content"], *(f"<tool_call>\n{it}\n</tool_call>" for it in calls)]
            message["content"] = "\n".join(filter(None, texts))
        if message["role"] == "tool" and not self._writes_results:
            self._lacks("tool results", "a user turn", where)
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            message = {"role": "user", "content": text}
        return message

    def _lacks(self, what: str, place: str, where: str) -> None:
        self._note(f"{what} written into {place} as text, as the chat template lacks a form", where)

    def render(self, chat: Conversation) -> str:
        try:
            text = self._render(chat.messages, chat.tools)
        except _FAILURES as error:
            raise InputError(f"{chat.where}: the chat template fails: {error}") from None
        if any(_is_lost(message, text) for message in chat.messages):
            self._note("content that the chat template leaves out or rewrites", chat.where)
        return text

    def spans(self, chat: Conversation, text: str, within: int) -> Iterator[tuple[int, int]]:
        """Where each trained turn that starts `within` so many characters starts and ends."""
        if not self._has_stop:
            self._note("no end-of-turn token in the chat template to teach stopping", chat.where)
        end = 0
        for place in (place for place, trained in enumerate(chat.trained) if trained):
            try:
                start = len(commonprefix([self._opening(chat, place), text]))  # noqa: RUF071
                if start >= within:
                    return
                last = place == len(chat.messages) - 1
                through = text if last else self._render(chat.messages[: place + 1], chat.tools)
            except _FAILURES as error:
                raise InputError(f"{chat.where}: the chat template fails: {error}") from None
            if start < end or (end := self._end(text, start, through)) <= start:
                raise InputError(
                    f"{chat.where}: cannot find turn {place + 1} in what the chat template writes. "
                    "Set data.chat_template to one that writes each turn after the one before."
                )
            yield start, end

    def _opening(self, chat: Conversation, place: int) -> str:
        before = chat.messages[:place]
        if before and self._prompts:
            return self._render(before, chat.tools, prompt=True)
        return self._render([*before, _MARKED], chat.tools).rpartition(_MARK)[0]

    def _end(self, text: str, start: int, through: str) -> int:
        through = through.rstrip() if self._has_stop else through
        if text.startswith(through):
            return len(through)
        # This template writes the last turn differently, as when it drops earlier reasoning.
        found = text.find(self._closing, start) if self._closing else -1
        return found + len(self._closing) if found >= 0 else -1

    def _render(self, messages: list[Message], tools: list[Any], prompt: bool = False) -> str:
        return self._tokenizer.apply_chat_template(
            messages,
            tools=tools or None,
            add_generation_prompt=prompt,
            tokenize=False,
            strftime_now=_DAY.strftime,
        )


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _is_lost(message: Message, text: str) -> bool:
    names = [call["function"]["name"] for call in message.get("tool_calls", [])]
    names += [message.get("name", "")] * (message["role"] != "tool")
    pieces = [*message["content"].split("</think>"), message.get("reasoning_content", ""), *names]
    pieces = [str(piece).replace("<think>", "").strip() for piece in pieces]
    return any(piece not in text and _json(piece) not in text for piece in pieces)
