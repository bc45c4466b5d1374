"""Tiny random models of real architectures, and data for them."""

import json
import random

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from sweeper.data.example import Example

VOCABULARY = 258
_SHAPE = dict(
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.1,
)
_WINDOWS = dict(sliding_window=6, layer_types=["sliding_attention", "full_attention"], head_dim=32)
# Each sets what is peculiar to its family, strongly enough that ignoring it changes the loss.
FUSED = {
    "llama": _SHAPE | dict(tie_word_embeddings=True, attention_bias=True, mlp_bias=True),
    "mistral": _SHAPE | dict(sliding_window=6),
    "qwen2": _SHAPE | _WINDOWS | dict(use_sliding_window=True),
    "qwen3": _SHAPE | dict(head_dim=32),
    "gemma2": _SHAPE | _WINDOWS | dict(attn_logit_softcapping=0.3, final_logit_softcapping=2.0),
    "gemma3_text": _SHAPE | _WINDOWS | dict(query_pre_attn_scalar=20),
    "phi3": _SHAPE | dict(sliding_window=6, partial_rotary_factor=0.5),
}
STOCK = {
    "gpt2": dict(n_embd=64, n_layer=2, n_head=4, initializer_range=0.1),
    "gpt_neox": _SHAPE,
    "granite": _SHAPE,
    "bloom": dict(hidden_size=64, n_layer=2, n_head=4, initializer_range=0.1),
    "mixtral": _SHAPE | dict(num_local_experts=4),
}


def byte_tokenizer(**settings):
    """One token per byte. It adds a start token, and pads with its end-of-text token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(["</s>", "<s>", *alphabet])}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = dict(bos_token="<s>", eos_token="</s>", pad_token="</s>")
    return PreTrainedTokenizerFast(tokenizer_object=core, **special, **settings)


def save_model(folder, architecture, **changes):
    torch.manual_seed(0)
    tokens = dict(vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=0, pad_token_id=0)
    config = AutoConfig.for_model(architecture, **tokens | (FUSED | STOCK)[architecture] | changes)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Norms and biases start at values that would hide mistakes.
                parameter.add_(torch.randn_like(parameter) / 5)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def examples(count, seed=0, longest=24):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(4, longest + 1, count)
    return [
        Example(rng.integers(0, 40, n, dtype=np.int32), np.arange(n) >= rng.integers(1, n))
        for n in lengths
    ]


def write_sums(path, count=60):
    rng = random.Random(0)
    pairs = [(rng.randrange(10 ** rng.randint(1, 6)), index) for index in range(count)]
    rows = [{"question": f"{a} plus {b}?", "answer": f" It is {a + b}."} for a, b in pairs]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def stock_loss(model, batch):
    """transformers' own mean loss on a padded, masked batch."""

    def padded(rows, filler):
        rows = [torch.tensor(row, dtype=torch.long) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(rows, True, filler).to(model.device)

    return model(
        input_ids=padded([it.tokens for it in batch], 0),
        attention_mask=padded([np.ones(len(it)) for it in batch], 0),
        labels=padded([np.where(it.trained, it.tokens, -100) for it in batch], -100),
        use_cache=False,
    ).loss
