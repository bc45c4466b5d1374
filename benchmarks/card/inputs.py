"""Name the card, and make what the other stages need: rows, a tokenizer, a model and a space."""

import argparse
import json
import random
import sys
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.card import checks
from sweeper.core.errors import InputError
from sweeper.core.units import format_size
from sweeper.proof.verdict import open_proven_device

_TICKETS = Path(__file__).parents[2] / "search_spaces/tickets.jsonl"


def write_rows(path: Path, preamble: int = 0) -> None:
    """The sample tickets, joined at random into rows of about 200 tokens and of uneven length.

    Every row begins with the first `preamble` tickets.
    """
    texts = [json.loads(line)["message"] for line in _TICKETS.read_text().splitlines()]
    rng = random.Random(0)

    def passage(most: int) -> str:
        return " ".join(rng.choices(texts, k=rng.randint(2, most)))

    start = " ".join(texts[:preamble])
    rows = ({"question": start + passage(10), "answer": passage(24)} for _ in range(400))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def train_tokenizer(data: Path) -> Any:
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import PreTrainedTokenizerFast

    core = ByteLevelBPETokenizer()
    core.train([str(data)], 8192, special_tokens=["</s>", "<pad>"], show_progress=False)
    core = Tokenizer.from_str(core.to_str())
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="<pad>")


def write_space(folder: Path, data: Path) -> None:
    weight_bytes = sum(it.stat().st_size for it in (folder / "model").glob("*.safetensors"))
    space = dict(batch_size=[2, 16], lora_rank=[8, 64], quantization=["none", "nf4"])
    written = {
        "model": str(folder / "model"),
        "data": {"train": str(data)},
        # Too little for the largest batch without checkpointing.
        "device": {"memory_limit": max(2 * weight_bytes, 100 * 2**20), "workers": 1},
        "budget": {"trials": 8, "train_examples": 64, "eval_examples": 16},
        "space": space | {"checkpointing": [False, True]},
        "tracking": {"uri": f"sqlite:///{folder}/mlflow.db"},
    }
    (folder / "space.yaml").write_text(json.dumps(written))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("shape")
    parser.add_argument("--tokenizer")
    parser.add_argument("--allow-cpu", action="store_true")
    args = parser.parse_args()
    try:
        device = open_proven_device("auto" if args.allow_cpu else "cuda")
    except InputError as error:
        print(error)
        sys.exit(1)
    print(f"{device.name}, {format_size(device.total_bytes)}")
    print(", ".join(f"{name} {version}" for name, version in device.versions.items()))
    if device.triton_fault:
        print(f"Triton cannot run: {device.triton_fault}")

    from transformers import AutoTokenizer

    if args.data.parent == args.folder:
        write_rows(args.data)
    write_rows(args.folder / "calls.jsonl", preamble=45)
    given = args.tokenizer
    tokenizer = AutoTokenizer.from_pretrained(given) if given else train_tokenizer(args.data)
    workloads.save_random_model(args.shape, tokenizer, str(args.folder / "model"))
    write_space(args.folder, args.data)
    print(f"Random weights of the shape {args.shape}, on {args.data.name}")
    checks.record(device.name, "passed", total_bytes=device.total_bytes, **device.versions)


if __name__ == "__main__":
    main()
