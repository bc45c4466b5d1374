"""The examples, the model and the arithmetic that every contender is given."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from sweeper.data.example import Example
from sweeper.data.split import split
from sweeper.spec.load import spec_from_dict
from tests.shapes import SHAPES

RANK, ALPHA, LEARNING_RATE = 16, 32, 2e-4


@dataclass(frozen=True)
class Workload:
    name: str
    steps: list[list[Example]]

    @property
    def examples(self) -> list[Example]:
        return [example for step in self.steps for example in step]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.examples))


def from_file(path: Path, tokenizer: Any, batch: int, steps: int, max_length: int) -> Workload:
    """Random rows of the part that a study would train on."""
    spec = spec_from_dict({"model": "-", "data": {"train": path, "max_length": max_length}})
    rows = list(split(spec.data, spec.seed, tokenizer)[0].examples())
    order = np.random.default_rng(0).permutation(len(rows))
    examples = [rows[place] for place in np.resize(order, batch * steps)]
    return Workload(path.name, [examples[n * batch : (n + 1) * batch] for n in range(steps)])


def long_rows(source: Workload, length: int, steps: int) -> Workload:
    """One row a step, of the source's text end to end, all of it trained on."""
    text = np.concatenate([example.tokens for example in source.examples])
    rows = np.resize(text, (steps, length))
    return Workload(f"{length}-token rows", [[Example(row, np.arange(length) > 0)] for row in rows])


def shape_config(shape: str) -> Any:
    """`shape` is the name of one, or a folder with a config.json."""
    from transformers import AutoConfig

    if shape in SHAPES:
        return AutoConfig.for_model(**SHAPES[shape])
    return AutoConfig.from_pretrained(shape)


def save_random_model(shape: str, tokenizer: Any, folder: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = shape_config(shape)
    config.vocab_size = max(config.vocab_size, len(tokenizer))
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(3)
    tokenizer.save_pretrained(folder)


def useful_flops(config: Any, workload: Workload) -> float:
    """The products that LoRA training of a Llama-like model needs. Recomputation is not counted."""
    from sweeper.models.batch import Batch

    hidden, inner = config.hidden_size, config.intermediate_size
    width = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    queries, keys = width * config.num_attention_heads, width * config.num_key_value_heads
    shapes = [(hidden, queries)] * 2 + [(hidden, keys)] * 2 + [(hidden, inner)] * 3
    per_token = sum(4 * a * b + 6 * RANK * (a + b) for a, b in shapes)
    # Only what this trainer cannot skip counts: each distinct token that a loss depends on.
    batches = [Batch.of(step, False, 0, lean=True, share=True) for step in workload.steps]
    segments = [pair for b in batches for pair in zip(b.lengths, b.key_lengths, strict=True)]
    tokens, trained = sum(own for own, _ in segments), sum(b.n_trained for b in batches)
    attention = sum(6 * queries * own * (2 * keys - own) for own, keys in segments)  # causal
    after_attention = sum(4 * a * b + 6 * RANK * (a + b) for a, b in (shapes[0], *shapes[4:]))
    layers = config.num_hidden_layers * (per_token * tokens + attention)
    return layers - after_attention * (tokens - trained) + 4 * hidden * config.vocab_size * trained


def matmul_rate(precision: str) -> float:
    """FLOP/s of a large square product on random data, in its fastest layout and library."""
    import torch

    from sweeper.models.precision import compute_dtype
    from sweeper_kernels.products import onednn_product

    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 1536)
    a, b, out = torch.randn(3, size, size, device=device, dtype=compute_dtype(precision))
    ways = [partial(torch.mm, a, right, out=out) for right in (b, b.T)]
    if device == "cpu" and precision == "fp32":
        ways.append(partial(onednn_product, a, b.T))
    rates = []
    for multiply in ways * 3:
        start = now()
        for _ in range(5):
            multiply()
        rates.append(5 * 2 * size**3 / (now() - start))
    return max(median(rates[way :: len(ways)]) for way in range(len(ways)))


def now() -> float:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
