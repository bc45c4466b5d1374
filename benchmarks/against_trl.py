"""`sweeper run` and `train` by the clock, against the steps of one untuned training with TRL.

Both train SmolLM2-135M in fp32 for one epoch on the same GSM8K rows, 8 to a step. TRL has rank 16,
a rate of 2e-4, and a micro-batch of 1, which is its fastest here. Both are scored on the test rows.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import studies
from benchmarks.contenders import peer_settings
from sweeper.data.example import Example
from sweeper.spec.load import spec_from_dict

MODEL = "HuggingFaceTB/SmolLM2-135M"
STEP = 8


def with_sweeper(space: dict[str, Any], folder: Path) -> None:
    _, searching = studies.run(space, folder, "study")
    start = time.perf_counter()
    command = [sys.executable, "-m", "sweeper", "train", "study", "--out", "model"]
    subprocess.run(command, cwd=folder, capture_output=True, check=True)
    saving = time.perf_counter() - start
    state = json.loads((folder / "model/training.json").read_text())
    print(
        f"sweeper: run {searching:.0f} s, of which {state['seconds']:.0f} s are the training's "
        f"steps, and train {saving:.0f} s. Test loss {state['test']['eval_loss']:.4f}.",
        flush=True,
    )


def with_trl(space: dict[str, Any], folder: Path) -> None:
    import peft
    import torch
    import transformers
    import trl
    from datasets import Dataset

    from sweeper.training.preparation import prepare

    spec = spec_from_dict(space)
    data = prepare(spec.tokenization(spec.sources[0]))
    rows = Dataset.from_list([_row(example) for example in data.train.shuffled()])
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    lora = peft.LoraConfig("CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    settings = peer_settings(str(folder / "trl"), "fp32", STEP, 1)
    settings |= dict(learning_rate=2e-4, lr_scheduler_type="linear", num_train_epochs=1)
    arguments = trl.SFTConfig(max_length=None, gradient_checkpointing=False, **settings)
    data.tokenizer.pad_token = data.tokenizer.eos_token
    trainer = trl.SFTTrainer(
        peft.get_peft_model(model, lora), arguments, None, rows, processing_class=data.tokenizer
    )
    seconds = trainer.train().metrics["train_runtime"]
    nats = tokens = 0
    for example in data.parted(spec.sample_sizes()).test.examples():
        row = {name: torch.tensor([values]) for name, values in _row(example).items()}
        with torch.no_grad():
            nats += model.eval()(**row).loss.item() * example.n_trained
        tokens += example.n_trained
    print(f"TRL: {len(rows)} rows in {seconds:.0f} s of steps. Test loss {nats / tokens:.4f}.")


def _row(example: Example) -> dict[str, list[int]]:
    tokens = example.tokens.tolist()
    labels = [token if kept else -100 for token, kept in zip(tokens, example.trained, strict=True)]
    return {"input_ids": tokens, "labels": labels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K, as JSONL")
    parser.add_argument("--rows", type=int, default=320, help="to train on")
    args = parser.parse_args()
    held_out = 64
    data = {"train": str(args.gsm8k.resolve()), "split": f"train[:{args.rows + held_out}]"}
    data |= {"prompt_template": "Question: {question}\nAnswer:\n", "completion": "answer"}
    space = {
        "model": MODEL,
        "data": data | {"eval": held_out / (args.rows + held_out)},
        "goal": {"epochs": 1},
        "space": {
            "batch_size": [1, 2, 4, 8],
            "effective_batch_size": STEP,
            "lora_rank": {"low": 8, "high": 64, "log": True, "open": True},
            "learning_rate": {"low": 2e-4, "high": 2e-3, "log": True, "open": True},
            "precision": "fp32",
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        with_sweeper(space, Path(folder))
        with_trl(space, Path(folder))


if __name__ == "__main__":
    main()
