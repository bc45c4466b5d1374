"""From texts and conversations to tokens, each marked as trained on or given."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, groupby, pairwise
from typing import Any

import numpy as np

from sweeper.core.errors import InputError
from sweeper.data.bodies import Body, Preference, Text
from sweeper.data.chats.conversation import Conversation, as_json, passages
from sweeper.data.chats.turns import Transcriber, Transcript
from sweeper.data.example import Example
from sweeper.data.formats.row import Note
from sweeper.data.texts import Item
from sweeper.data.tokenizing import Tokenizer, Tokenizing, Tokens, start_tokens

_BLOCK_CHARACTERS, _BLOCK_ROWS = 2**18, 1000


@dataclass(frozen=True)
class Encoded:
    """An example, with its length before the cut."""

    example: Example  # cut to the length allowed
    uncut: int  # its length before that
    is_piece: bool = False  # of a long text


class Encoder:
    """Tokenizes items for one model."""

    def __init__(
        self, tokenizer: Tokenizer, max_length: int, note: Note, stop: str | None, in_pieces: bool
    ) -> None:
        """With `in_pieces`, a plain text that is too long is divided, and not cut."""
        self._stop = stop
        self._in_pieces = in_pieces
        self._tokenizer, self._max_length, self._note = tokenizer, max_length, note
        self._start, self._end = start_tokens(tokenizer), tokenizer.eos_token_id
        self._tokenize = Tokenizing(tokenizer, max_length)
        self._fitting = 0  # characters of the present chat that are known to leave room

    @cached_property
    def _transcriber(self) -> Transcriber:
        if not self._tokenizer.is_fast:
            raise InputError("Chats need a tokenizer with a tokenizer.json, to locate the turns.")
        return Transcriber(self._tokenizer, self._note, self._stop)

    def encode(self, items: Iterable[Item]) -> Iterator[tuple[Item, list[Encoded]]]:
        """Each item with its examples: none if nothing is trained, and several for some chats.

        Items go in blocks, since a tokenizer spreads a block over the cores.
        """
        block: list[Item] = []
        size = 0
        for item in items:
            full = size > _BLOCK_CHARACTERS or len(block) == _BLOCK_ROWS
            if full or (block and type(block[0].body) is not type(item.body)):
                yield from self._block(block)
                block, size = [], 0
            block.append(item)
            size += len(item.content)
        yield from self._block(block)

    def count_trained(self, body: Body) -> int:
        """The tokens that would be trained if nothing were cut. For a chat it is an estimate."""
        if isinstance(body, Preference):
            return self.count_trained(body.chosen) + self.count_trained(body.rejected)
        if isinstance(body, Text):
            return self._tokenize([body.completion])[0].count + 1
        taught = compress(body.messages, body.trained)
        texts = [
            " ".join([*passages(turn), *map(as_json, turn.get("tool_calls", []))])
            for turn in taught
        ]
        return sum(tokens.count + 1 for tokens in self._tokenize(texts))

    def _block(self, block: list[Item]) -> Iterator[tuple[Item, list[Encoded]]]:
        bodies: list[Any] = [item.body for item in block]
        encode = self._pairs if isinstance(bodies[0], Preference) else self._whole_bodies
        return zip(block, encode(bodies), strict=True)

    def _whole_bodies(self, bodies: list[Any]) -> Iterator[list[Encoded]]:
        for body, encoded in zip(bodies, self._bodies(bodies), strict=True):
            is_long = any(each.uncut > self._max_length for each in encoded)
            is_plain_text = isinstance(body, Text) and not body.prompt
            yield (
                self._pieces(body.completion)
                if is_long and is_plain_text and self._in_pieces
                else encoded
            )

    def _pieces(self, text: str) -> list[Encoded]:
        """Of equal length. Each begins with the start token, or else with the token before it."""
        ids = self._tokenize.whole(text)
        ids = ids[len(self._start) :] if ids[: len(self._start)] == self._start else ids
        ids += [] if ids[-1] == self._end else [self._end]
        opening = self._start[: self._max_length - 1]
        skipped = 0 if opening else 1  # With no start token, nothing predicts the very first.
        room = self._max_length - max(1, len(opening))
        count = math.ceil((len(ids) - skipped) / room)
        edges = np.linspace(skipped, len(ids), count + 1).round().astype(int).tolist()
        pieces = []
        for start, end in pairwise(edges):
            given = opening or ids[start - 1 : start]
            tokens = np.array(given + ids[start:end], np.int32)
            example = Example(tokens, np.arange(len(tokens)) >= len(given))
            pieces.append(Encoded(example, len(tokens), is_piece=True))
        return pieces

    def _bodies(self, bodies: list[Any]) -> Iterator[list[Encoded]]:
        for kind, alike in groupby(bodies, type):
            yield from (self._texts if kind is Text else self._chats)(list(alike))

    def _pairs(self, pairs: list[Preference]) -> Iterator[list[Encoded]]:
        sides = self._bodies([side for pair in pairs for side in (pair.chosen, pair.rejected)])
        for pair, chosen, rejected in zip(pairs, sides, sides, strict=True):
            if isinstance(pair.chosen, Conversation) and max(len(chosen), len(rejected)) > 1:
                raise InputError(
                    f"{pair.chosen.where}: an answer has several turns, and the chat template "
                    "rewrites a turn once another follows. Keep one turn in each answer."
                )
            yield [
                Encoded(Example.pair(ours.example, theirs.example), max(ours.uncut, theirs.uncut))
                for ours, theirs in zip(chosen, rejected, strict=False)
            ]

    def _texts(self, texts: list[Text]) -> Iterator[list[Encoded]]:
        prompts = self._tokenize([text.prompt for text in texts])
        follows = [bool(text.prompt) for text in texts]
        answers = self._tokenize.continuations([text.completion for text in texts], follows)
        for text, prompt, answer in zip(texts, prompts, answers, strict=True):
            if not text.completion.strip():
                yield []
                continue
            # Text that already has its start or end token does not get a second.
            has_start = (prompt.ids or answer.ids)[: len(self._start)] == self._start
            start = [] if has_start else self._start
            end = [] if answer.ids[-1:] == [self._end] else [self._end]
            kept = np.array((start + prompt.ids + answer.ids + end)[: self._max_length], np.int32)
            example = Example(kept, np.arange(len(kept)) >= max(1, len(start) + prompt.count))
            yield [Encoded(example, len(start) + prompt.count + answer.count + len(end))]

    def _chats(self, chats: list[Conversation]) -> Iterator[list[Encoded]]:
        waiting: list[list[Transcript]] = []
        size = 0
        for place, chat in enumerate(chats, start=1):
            self._fitting = self._max_length
            waiting.append(
                self._transcriber.transcribe(chat, self._is_full) if any(chat.trained) else []
            )
            size += sum(len(transcript.text) for transcript in waiting[-1])
            if size > _BLOCK_CHARACTERS or place == len(chats):
                texts = [transcript.text for transcripts in waiting for transcript in transcripts]
                tokens = iter(self._tokenize(texts, offsets=True) if texts else [])
                for transcripts in waiting:
                    yield [self._marked(transcript, next(tokens)) for transcript in transcripts]
                waiting, size = [], 0

    def _is_full(self, prompt: str) -> bool:
        """Tokens are counted only when the prompt has doubled, so this may say so late."""
        if len(prompt) <= 2 * self._fitting:
            return False
        self._fitting = len(prompt)
        return self._tokenize([prompt])[0].count >= self._max_length

    def _marked(self, transcript: Transcript, tokens: Tokens) -> Encoded:
        starts, ends = np.array(tokens.offsets[: self._max_length]).T
        trained = np.zeros(len(starts), np.bool_)
        for start, end in transcript.spans:
            trained |= (ends > start) & (starts < end)
        trained[0] = False  # Nothing comes before it to predict it.
        example = Example(np.array(tokens.ids[: self._max_length], np.int32), trained)
        return Encoded(example, tokens.count)
