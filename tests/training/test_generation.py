"""Generation in batches gives each prompt the answer that it would get alone."""

from contextlib import contextmanager

import pytest
import torch
from transformers import AutoModelForCausalLM

from sweeper.models.generation import Prompt, generate
from tests import tiny


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_batch_that_does_not_fit_is_halved_and_the_answers_stay(tiny_model, architecture):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(architecture))
    tokenizer, sizes = tiny.byte_tokenizer(), []
    prompts = [Prompt.of(example) for example in tiny.examples(9)]
    alone = [generate(model, tokenizer, [prompt], 6)[0] for prompt in prompts]
    model.get_input_embeddings().register_forward_hook(lambda _, x, y: sizes.append(len(y)))

    @contextmanager
    def at_most_three():
        yield
        if sizes[-1] > 3:
            raise torch.OutOfMemoryError("exhausted")

    assert generate(model, tokenizer, prompts, 6, at_most_three) == alone
    assert set(sizes) == {9, 4, 2, 1}
