"""The examples as `input_ids` and `labels`, which TRL and Axolotl both take as they are."""

import json
from pathlib import Path

import numpy as np

from sweeper.core.files import replacing
from sweeper.data.split import Part


def write_pretokenized(train: Part, held_out: Part, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("train", train), ("test", held_out)):
        with replacing(folder / f"{name}.jsonl") as partial, partial.open("w") as file:
            for example in part.shuffled(seed=0):
                row = {"input_ids": example.tokens.tolist(), "attention_mask": [1] * len(example)}
                row["labels"] = np.where(example.trained, example.tokens, -100).tolist()
                file.write(json.dumps(row, separators=(",", ":")) + "\n")
