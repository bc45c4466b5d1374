"""From texts and conversations to tokens, each marked as trained on or given."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sweeper.data.chat import ChatTemplate
from sweeper.data.conversation import Conversation
from sweeper.data.example import Example
from sweeper.data.formats.row import MOST_CHARACTERS, Note, too_long
from sweeper.data.texts import Text
from sweeper.errors import InputError

_BLOCK_CHARACTERS, _BLOCK_ROWS = 2**18, 1000


@dataclass(frozen=True)
class Encoded:
    where: str
    content: bytes  # equal for repeated rows, under any tokenizer
    example: Example | None  # cut to the length allowed; None if the row has nothing to train on
    uncut: int  # its length before that


class Encoder:
    def __init__(self, tokenizer: Any, max_length: int, note: Note) -> None:
        self._tokenizer, self._max_length, self._note = tokenizer, max_length, note
        self._start, self._end = start_tokens(tokenizer), tokenizer.eos_token_id

    @cached_property
    def _template(self) -> ChatTemplate:
        if not self._tokenizer.is_fast:
            raise InputError("Chats need a tokenizer with a tokenizer.json, to locate the turns.")
        return ChatTemplate(self._tokenizer, self._note)

    def encode(self, items: Iterable[Text | Conversation]) -> Iterator[Encoded]:
        """In blocks, since a tokenizer spreads one over the cores."""
        block: list[tuple[Any, bytes]] = []
        size = 0
        for item in items:
            full = size > _BLOCK_CHARACTERS or len(block) == _BLOCK_ROWS
            if full or (block and type(block[0][0]) is not type(item)):
                yield from self._block(block)
                block, size = [], 0
            block.append((item, _content(item)))
            size += len(block[-1][1])
        yield from self._block(block)

    def _block(self, block: list[tuple[Any, bytes]]) -> Iterator[Encoded]:
        items = [item for item, _ in block]
        results = self._texts(items) if isinstance(items[0], Text) else self._chats(items)
        for (item, content), (example, uncut) in zip(block, results, strict=True):
            yield Encoded(item.where, content, example, uncut)

    def _tokenize(self, texts: list[str], **options: bool) -> Any:
        settings = dict(add_special_tokens=False, return_attention_mask=False, verbose=False)
        return self._tokenizer(texts, **settings, **options)

    def _texts(self, texts: list[Text]) -> Iterator[tuple[Example | None, int]]:
        prompts = self._tokenize([it.prompt for it in texts])["input_ids"]
        completions = self._tokenize([it.completion for it in texts])["input_ids"]
        for text, prompt, completion in zip(texts, prompts, completions, strict=True):
            # Text that already has its start or end token does not get a second.
            if (prompt or completion)[: len(self._start)] != self._start:
                prompt = self._start + prompt
            tokens = prompt + completion + [self._end] * (completion[-1:] != [self._end])
            kept = np.array(tokens[: self._max_length], np.int32)
            example = Example(kept, np.arange(len(kept)) >= max(1, len(prompt)))
            yield example if text.completion.strip() else None, len(tokens)

    def _chats(self, chats: list[Conversation]) -> Iterator[tuple[Example | None, int]]:
        template = self._template
        chats = [template.adapt(it) if any(it.trained) else it for it in chats]
        texts = [template.render(it) if any(it.trained) else "" for it in chats]
        encoded = self._tokenize(texts, return_offsets_mapping=True)
        rows = zip(chats, texts, encoded["input_ids"], encoded["offset_mapping"], strict=True)
        for chat, text, tokens, offsets in rows:
            if not text:
                yield None, 0
                continue
            starts, ends = np.array(offsets[: self._max_length]).T
            trained = np.zeros(len(starts), np.bool_)
            for start, end in template.spans(chat, text, within=ends.max()):
                trained |= (ends > start) & (starts < end)
            trained[0] = False  # Nothing comes before it to predict it.
            yield Example(np.array(tokens[: self._max_length], np.int32), trained), len(tokens)


def start_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer itself puts before a text."""
    bare, full = (tokenizer("a", add_special_tokens=flag)["input_ids"] for flag in (False, True))
    return list(full[: full.index(bare[0])])


def _content(item: Text | Conversation) -> bytes:
    if isinstance(item, Text):
        text = f"{item.prompt}\0{item.completion}"
    else:
        turns = [
            [it["role"], it["content"], it.get("reasoning_content")]
            + [call["function"] for call in it.get("tool_calls", [])]
            for it in item.messages
        ]
        text = json.dumps([turns, item.tools], ensure_ascii=False, default=str)
    if len(text) > MOST_CHARACTERS:
        raise too_long(item.where)
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{item.where}: the row holds half of a \\u surrogate pair.") from None
