"""Greedy answers to a few held-out prompts."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from sweeper.data.example import Example
from sweeper.data.tokenizing import Tokenizer

_SAMPLES, _NEW_TOKENS = 3, 64


def prompts(examples: Sequence[Example]) -> list[tuple[list[int], list[int]]]:
    """What comes before the first trained token, and the run of trained tokens that follows."""
    found = {}
    for example in examples:
        start = int(example.trained.argmax())
        if start == 1:  # Plain text has no prompt, so its opening serves.
            start = max(1, min(len(example) // 2, _NEW_TOKENS))
        end = start + int(example.trained[start:].cumprod().sum())
        found[tuple(example.tokens[:start].tolist())] = example.tokens[start:end].tolist()
    return [(list(prompt), expected) for prompt, expected in found.items()][:_SAMPLES]


def stop_tokens(tokenizer: Tokenizer, *answers: list[int]) -> list[int]:
    """A chat's turn may end with a token of its own."""
    ends = {tokens[-1] for tokens in answers if tokens} & set(tokenizer.added_tokens_decoder)
    return sorted({tokenizer.eos_token_id, *ends})


def answer(
    model: PreTrainedModel, tokenizer: Tokenizer, prompt: list[int], expected: list[int]
) -> str:
    room = (getattr(model.config, "max_position_embeddings", None) or 2**31) - len(prompt)
    stops = stop_tokens(tokenizer, expected)
    tokens = torch.tensor([prompt], device=model.device)
    new = model.generate(
        input_ids=tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=min(_NEW_TOKENS, room),
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        eos_token_id=stops,
        pad_token_id=tokenizer.eos_token_id,
    )[0, len(prompt) :]
    text = tokenizer.decode(new, skip_special_tokens=True)
    return text if int(new[-1]) in stops else f"{text}…"
