"""How often the 95% interval of a test score holds the score on fresh rows.

A small model trains once on a part of each file, and scores all the other rows. Each seeded split
then takes some of their groups as test rows, and others as the fresh rows.
"""

import argparse
import random
from pathlib import Path

import torch

from sweeper.core.intervals import Ratio
from sweeper.core.measures import EVAL_LOSS, EXACT_MATCH, TOKEN_ACCURACY, Measure
from sweeper.devices.opening import open_device
from sweeper.models.adapters import make_trainable
from sweeper.models.loading import load_base
from sweeper.spec.load import spec_from_dict
from sweeper.spec.rules import Rules
from sweeper.training.optimizers import learning_rate
from sweeper.training.preparation import prepare
from sweeper.training.tasks.task import Ratios
from sweeper.training.trainer import Trainer, chunks

# Each file's columns, the share that is held out, and the metrics that mean something for it.
FILES = {
    "banking77.csv": ("text", "category", 0.75, (EXACT_MATCH, EVAL_LOSS)),
    "gsm8k.jsonl": ("question", "answer", 0.85, (TOKEN_ACCURACY, EVAL_LOSS)),
}
FRESH_ROWS = 2000
SETTINGS = {"lora_rank": 64, "learning_rate": 1e-3, "batch_size": 8, "effective_batch_size": 8}
Group = list[Ratios]


def scored_groups(model: str, path: Path, most_rows: int) -> list[Group]:
    prompt, completion, share, _ = FILES[path.name]
    data = {"train": str(path), "completion": completion, "eval": share}
    data["prompt_template"] = f"{{{prompt}}}\n"
    spec = spec_from_dict({"model": model, "data": data})
    prepared = prepare(spec.tokenization(spec.sources[0]))
    source = prepared.facts.source
    device = open_device("cpu")
    point = SETTINGS | {"model": source.name, "precision": "fp32"}
    config = Rules(device, {source.name: prepared.facts}).resolve(point)
    assert config
    network = make_trainable(load_base(source, "none", torch.float32, "cpu"), config, 0)
    trainer = Trainer(network, config, device, prepared.held_out.corpus.spec.limit)
    steps = list(chunks(list(prepared.train.shuffled()), config.effective_batch_size))
    for number, examples in enumerate(steps):
        trainer.step(examples, learning_rate(config, number, len(steps)))
    held_out = prepared.held_out
    keys = [key for (key,) in held_out.select("key", f"ORDER BY key, id LIMIT {most_rows}")]
    scores = trainer.evaluate(list(held_out.examples("key, id", most_rows))).examples
    groups: dict[int, Group] = {}
    for key, ratios in zip(keys, scores, strict=True):
        groups.setdefault(key, []).append(ratios)
    return list(groups.values())


def ratio(groups: list[Group], measure: Measure) -> Ratio:
    return Ratio(
        (sum(row[measure.name][0] for row in group), sum(row[measure.name][1] for row in group))
        for group in groups
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, help=f"the folder that holds {' and '.join(FILES)}")
    parser.add_argument("--splits", type=int, default=400)
    parser.add_argument("--most-rows", type=int, default=5000, help="to score, of each file")
    args = parser.parse_args()
    sizes = (16, 32, 64, 128)
    print(f"| file | score | {' | '.join(f'{size} test groups' for size in sizes)} |")
    for name, (*_, measures) in FILES.items():
        groups = scored_groups(args.model, args.data / name, args.most_rows)
        for measure in measures:
            held = dict.fromkeys(sizes, 0)
            for seed in range(args.splits):
                shuffled = random.Random(seed).sample(groups, len(groups))
                for size in sizes:
                    found = ratio(shuffled[:size], measure).interval(measure)
                    fresh = ratio(shuffled[size : size + FRESH_ROWS], measure).value
                    held[size] += not found.excludes(fresh)
            score = f"{measure.label} {measure.format(ratio(groups, measure).value)}"
            cells = " | ".join(f"{count / args.splits:.0%}" for count in held.values())
            print(f"| {name} | {score} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
