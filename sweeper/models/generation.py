"""Greedy answers to held-out prompts, in batches that shrink until they fit."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from transformers import Cache, DynamicCache, PreTrainedModel

from sweeper.data.example import Example
from sweeper.data.prefixes import LEAST_HELD, common_length
from sweeper.data.tokenizing import Tokenizer
from sweeper.models.architectures import is_tested, rope_switch
from sweeper.models.out_of_memory import out_of_memory_message

_OPENING = 64  # tokens of a plain text that serve as its prompt
_LARGEST_BATCH = 64


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    expected: tuple[int, ...]

    @classmethod
    def of(cls, example: Example, last: bool = True) -> "Prompt":
        """What comes before the example's last answer, or its first, and that answer."""
        example = example.sequences[0]  # Of a pair, the chosen answer is expected.
        edges = np.flatnonzero(np.diff(example.trained, prepend=False, append=False)).tolist()
        start, end = edges[-2:] if last else edges[:2]
        if start == 1:
            start = max(1, min(end // 2, _OPENING))
        tokens = example.tokens.tolist()
        return cls(tuple(tokens[:start]), tuple(tokens[start:end]))


@dataclass(frozen=True)
class Answer:
    text: str
    has_ended: bool


def stop_tokens(tokenizer: Tokenizer, prompts: Sequence[Prompt]) -> list[int]:
    """A chat's turn may end with a token of its own."""
    ends = {prompt.expected[-1] for prompt in prompts if prompt.expected}
    return sorted({tokenizer.eos_token_id, *(ends & set(tokenizer.added_tokens_decoder))})


def room_for_answers(prompts: Sequence[Prompt]) -> int:
    """New tokens: twice the longest expected answer."""
    return max(32, 2 * max(len(prompt.expected) for prompt in prompts))


def generate(
    model: PreTrainedModel,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    new_tokens: int,
    each_batch: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> list[Answer]:
    """`each_batch` may enforce a memory limit."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31
    stops, size = stop_tokens(tokenizer, prompts), _LARGEST_BATCH
    waiting = sorted(set(prompts), key=lambda prompt: (-len(prompt.tokens), prompt.tokens))
    answers: dict[Prompt, Answer] = {}
    while waiting:
        room = min(new_tokens, positions - len(waiting[0].tokens))
        # A prompt that nearly fills the model would cut its neighbours' answers short.
        batch = waiting[: size if room == new_tokens else 1]
        try:
            with each_batch():
                found = _generate(model, batch, room, stops)
        except (RuntimeError, MemoryError) as error:
            if len(batch) == 1 or not out_of_memory_message(error):
                raise
            size = len(batch) // 2
            continue
        for prompt, tokens in zip(batch, found, strict=True):
            end = next((place for place, token in enumerate(tokens) if token in stops), None)
            text = tokenizer.decode(tokens[:end], skip_special_tokens=True)
            answers[prompt] = Answer(text, has_ended=end is not None)
        del waiting[: len(batch)]
    return [answers[prompt] for prompt in prompts]


def _generate(
    model: PreTrainedModel, batch: list[Prompt], new_tokens: int, stops: list[int]
) -> list[list[int]]:
    """Padding lies between what the prompts share and the rest, where the mask hides it."""
    width = len(batch[0].tokens)
    shared, cache = _shared_beginning(model, batch)
    rows = []
    masks = []
    for prompt in batch:
        padding = width - len(prompt.tokens)
        rows.append([*prompt.tokens[:shared], *[stops[0]] * padding, *prompt.tokens[shared:]])
        masks.append([1] * shared + [0] * padding + [1] * (len(prompt.tokens) - shared))
    return model.generate(
        input_ids=torch.tensor(rows, device=model.device),
        attention_mask=torch.tensor(masks, device=model.device),
        max_new_tokens=new_tokens,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        eos_token_id=stops,
        pad_token_id=stops[0],
        **(
            {"past_key_values": cache, "use_cache": True, "cache_implementation": None}
            if cache
            else {}
        ),
    )[:, width:].tolist()


def _shared_beginning(model: PreTrainedModel, batch: list[Prompt]) -> tuple[int, Cache | None]:
    """Its length, and its keys and values for each prompt.

    A sliding window would count the padding after it, and long RoPE would turn it by other angles.
    """
    openings = [np.array(prompt.tokens[:-1], np.int32) for prompt in batch]
    shared = min(common_length(openings[0], opening) for opening in openings)
    is_plain = is_tested(model) and math.isinf(rope_switch(model.config))
    if len(batch) == 1 or shared < LEAST_HELD or not is_plain:
        return 0, None
    cache = DynamicCache(config=model.config)
    if any(cache.is_sliding):
        return 0, None
    with torch.no_grad():
        tokens = torch.tensor([batch[0].tokens[:shared]], device=model.device)
        model(input_ids=tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
    cache.batch_repeat_interleave(len(batch))
    return shared, cache
