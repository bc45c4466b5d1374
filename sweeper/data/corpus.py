"""A file's examples, tokenized once and held compactly."""

from array import array
from collections.abc import Iterator
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from sweeper.data.example import Example
from sweeper.data.texts import Text, read_texts
from sweeper.errors import InputError
from sweeper.spec.schema import DataSpec


class Corpus:
    def __init__(self, path: Path, spec: DataSpec, tokenizer: Any, seed: int) -> None:
        tokens, lengths, given, keys = array("i"), array("q"), array("q"), array("Q")
        self.truncated = self.dropped = empty = 0
        for text, prompt, completion in _tokenize(read_texts(path, spec), tokenizer):
            ids = [*prompt, *completion][: spec.max_length]
            untrained = max(1, len(prompt))  # Nothing comes before the first token to predict it.
            if not text.completion.strip() or untrained >= len(ids):
                self.dropped += 1
                empty += not text.completion.strip()
                continue
            self.truncated += len(prompt) + len(completion) > spec.max_length
            tokens.extend(ids)
            lengths.append(len(ids))
            given.append(untrained)
            content = f"{seed}\0{text.prompt}\0{text.completion}".encode()
            keys.append(int.from_bytes(blake2b(content, digest_size=8).digest()))
        if not lengths and empty == self.dropped:
            raise InputError(f"{path.name}: the text to train on is empty in every row.")
        if not lengths:
            raise InputError(
                f"{path.name}: every prompt fills data.max_length ({spec.max_length} tokens), "
                "which leaves nothing to train on. Raise it."
            )
        self._tokens, self._given = np.asarray(tokens), np.asarray(given)
        self.lengths = np.asarray(lengths)
        self.n_trained = self.lengths - self._given
        self.keys = np.asarray(keys)  # equal for rows of equal text
        self.largest_token = int(self._tokens.max())
        self._starts = np.cumsum(self.lengths) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        start, length = self._starts[index], self.lengths[index]
        return Example(
            self._tokens[start : start + length], np.arange(length) >= self._given[index]
        )


def _tokenize(texts: Iterator[Text], tokenizer: Any) -> Iterator[tuple[Text, list[int], list[int]]]:
    start = _start_tokens(tokenizer)
    while block := list(islice(texts, 1000)):
        prompts, completions = (
            tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"]
            for part in ([it.prompt for it in block], [it.completion for it in block])
        )
        for text, prompt, completion in zip(block, prompts, completions, strict=True):
            # Text that already has its start or end token does not get a second.
            opening = [] if (prompt or completion)[: len(start)] == start else start
            closing = (
                [] if completion[-1:] == [tokenizer.eos_token_id] else [tokenizer.eos_token_id]
            )
            yield text, opening + prompt, completion + closing


def _start_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer itself puts before a text."""
    bare, full = (tokenizer("a", add_special_tokens=flag)["input_ids"] for flag in (False, True))
    return list(full[: full.index(bare[0])])
