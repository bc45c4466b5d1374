"""The tasks, each small enough for a whole grid of full-length trainings on one core."""

import csv
import json
import random
from dataclasses import dataclass
from pathlib import Path

from sweeper.core.files import Json

WHOLE = "HuggingFaceTB/SmolLM2-135M"
# A pretrained model, and the layers of it that are kept.
_MODELS = {"pythia": ("EleutherAI/pythia-14m", None), "llama": ("HuggingFaceTB/SmolLM2-135M", 2)}
_VOCABULARY = 4096  # tokens that are kept, since the output layer is most of a small model's work


@dataclass(frozen=True)
class Task:
    name: str
    model: str
    file: str
    columns: tuple[str, ...]  # the prompt's, and the completion's or else a pair's two
    rows: int  # to train on
    held_out: int
    epochs: int
    step: int  # examples
    max_length: int
    ranks: tuple[int, ...] = (1, 4, 16, 64)
    rates: tuple[float, ...] = (2e-4, 4.5e-4, 1e-3, 2.3e-3, 5e-3)

    def space(self, data: Path, folder: Path) -> Json:
        """Its space, once its model and its rows are in the folder."""
        model, rows = folder / self.model, folder / f"{self.name}.jsonl"
        if self.model != WHOLE and not model.exists():
            _shrink(*_MODELS[self.model], model)
        if not rows.exists():
            self._write_rows(data / self.file, rows)
        share = self.held_out / (self.rows + self.held_out)
        return {
            "name": self.name,
            "model": WHOLE if self.model == WHOLE else str(model),
            "data": {"train": str(rows), "eval": share, "max_length": self.max_length},
            "device": {"type": "cpu"},
            "budget": {"eval_examples": self.held_out},
            "space": {
                "lora_rank": list(self.ranks),
                "learning_rate": list(self.rates),
                "effective_batch_size": self.step,
                "batch_size": self.step,
                "precision": "fp32",
            },
        }

    def _write_rows(self, source: Path, target: Path) -> None:
        with source.open(encoding="utf-8", newline="") as file:
            readers = {".csv": csv.DictReader, ".json": json.load}
            rows = list(readers.get(source.suffix, lambda lines: map(json.loads, lines))(file))
        prompt, *answers = self.columns
        names = ("chosen", "rejected") if answers[1:] else ("completion",)
        # Prompts that would leave little room for their completions are passed over.
        short = [row for row in rows if len(row[prompt].encode()) < 1.5 * self.max_length]
        random.Random(0).shuffle(short)
        chosen = short[: self.rows + self.held_out]
        pairs = (
            {"prompt": f"{row[prompt]}\n"} | dict(zip(names, map(row.get, answers), strict=True))
            for row in chosen
        )
        target.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


_RANKS = (8, 64)
_RATES = (5e-5, 1.3e-4, 3.2e-4, 8e-4, 2e-3, 5e-3)
_PAIR_RATES = (1e-5, 2.5e-5, 6.3e-5, 1.6e-4, 4e-4, 1e-3)
_SUMS = "gsm8k.jsonl", ("question", "answer")
_SEEDS = "alpaca_seed.json", ("instruction", "output")
_PAIRS = "gsm8k_pairs.jsonl", ("prompt", "chosen", "rejected")
# The search was developed on these.
DEVELOPMENT = [
    Task("intents", "pythia", "banking77.csv", ("text", "category"), 1536, 128, 1, 8, 96),
    Task("seed-tasks", "pythia", *_SEEDS, 112, 48, 5, 4, 96),
    Task("sums", "pythia", *_SUMS, 384, 48, 1, 2, 128),
    Task("intents-llama", "llama", "banking77.csv", ("text", "category"), 512, 96, 2, 4, 96),
    Task("korean", "pythia", "chatbot_ko.csv", ("Q", "A"), 768, 64, 1, 4, 96),
    Task("solutions", "pythia", "gsm8k_pairs.jsonl", ("prompt", "chosen"), 64, 48, 6, 2, 128),
    Task("whole", WHOLE, *_SUMS, 64, 32, 1, 2, 96, (16, 64), (7e-5, 2e-4, 6e-4, 1.8e-3)),
    Task("pairs", "pythia", *_PAIRS, 128, 48, 1, 1, 160, _RANKS, _PAIR_RATES),
    Task(
        "questions", "pythia", _SUMS[0], ("answer", "question"), 256, 48, 1, 1, 160, _RANKS, _RATES
    ),
    Task("korean-llama", "llama", "chatbot_ko.csv", ("A", "Q"), 384, 48, 1, 2, 96, _RANKS, _RATES),
]
# These were run only to report. Their rates were set before any had trained, and are far apart.
REPORTED = [
    Task("seeds-whole", WHOLE, *_SEEDS, 64, 32, 1, 2, 64, (16, 64), (1e-4, 3e-4, 9e-4, 2.7e-3)),
    Task("pairs-llama", "llama", *_PAIRS, 96, 48, 1, 1, 160, _RANKS, _PAIR_RATES),
    Task(
        "requests",
        "pythia",
        "banking77.csv",
        ("category", "text"),
        768,
        64,
        1,
        4,
        96,
        _RANKS,
        _RATES,
    ),
    Task("sums-llama", "llama", *_SUMS, 192, 48, 1, 1, 128, _RANKS, _RATES),
    Task("seeds-llama", "llama", *_SEEDS, 112, 48, 2, 2, 96, _RANKS, _RATES),
    Task("replies", "pythia", "chatbot_ko.csv", ("A", "Q"), 640, 64, 1, 4, 96, _RANKS, _RATES),
    Task(
        "wrong-sums",
        "pythia",
        _PAIRS[0],
        ("prompt", "rejected"),
        256,
        48,
        1,
        2,
        160,
        _RANKS,
        _RATES,
    ),
]


def _shrink(name: str, layers: int | None, folder: Path) -> None:
    """Keep the commonest tokens, so that rarer words are spelled in pieces, and the end layers."""
    import torch
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

    whole = AutoTokenizer.from_pretrained(name)
    rules = json.loads(whole.backend_tokenizer.to_str())
    kept = {piece: n for piece, n in rules["model"]["vocab"].items() if n < _VOCABULARY}
    merges = [[a, b] for a, b in rules["model"]["merges"] if {a, b, a + b} <= kept.keys()]
    rules["model"] |= {"vocab": kept, "merges": merges}
    rules["added_tokens"] = [each for each in rules["added_tokens"] if each["content"] in kept]
    core = Tokenizer.from_str(json.dumps(rules))
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.resize_token_embeddings(_VOCABULARY)
    if layers:
        del model.model.layers[layers // 2 : -(layers // 2)]
        model.config.num_hidden_layers = layers
    model.save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token=whole.eos_token).save_pretrained(
        folder
    )
