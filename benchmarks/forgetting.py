"""Whether the built-in sample ranks forgetting as real general data does.

SmolLM2-135M-Instruct learns BANKING77's labels under several settings. Each model's loss is then
taken on the built-in rows that such a study scores, on GSM8K and on Self-Instruct's seed tasks.
"""

import argparse
import math
import os
from dataclasses import replace
from pathlib import Path

from scipy.stats import spearmanr

from sweeper.core.stopping import StopSwitch
from sweeper.devices.opening import backend_of, open_device
from sweeper.models.adapters import make_trainable
from sweeper.models.loading import load_base
from sweeper.models.precision import weight_dtype
from sweeper.scoring.forgetting import ForgettingMeter
from sweeper.spec.load import spec_from_dict
from sweeper.spec.rules import Rules
from sweeper.training.loop import Schedule, TrainingLoop
from sweeper.training.preparation import prepare
from sweeper.training.state import TrainingState
from sweeper.training.trainer import Trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = 192
SETTINGS = [
    *({"learning_rate": rate} for rate in (1e-4, 3e-4, 1e-3, 3e-3)),
    {"learning_rate": 1e-3, "lora_rank": 2},
    {"learning_rate": 1e-3, "lora_targets": "attention"},
    {"learning_rate": 3e-4, "lora_alpha": 128},
    {"learning_rate": 1e-4, "method": "full"},
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the three files")
    folder = parser.parse_args().data
    task = {"train": folder / "banking77.csv", "prompt": "text", "completion": "category"}
    task |= {"chat": True}
    samples = {}
    for name in ("built-in", "gsm8k.jsonl", "alpaca_seed.json"):
        retain = {} if name == "built-in" else {"retain": folder / name}
        budget = {"train_examples": EXAMPLES}
        spec = spec_from_dict({"model": MODEL, "data": task | retain, "budget": budget})
        data = prepare(spec.tokenization(spec.sources[0]))
        samples[name] = data.sample(spec.sample_sizes())
        print(f"{name}: {len(samples[name].general.scored)} rows")
    device = open_device("auto")
    rules = Rules(device, {MODEL: data.facts})
    source = data.facts.source
    rises: dict[str, list[float]] = {name: [] for name in samples}
    for settings in SETTINGS:
        config = rules.resolve({"model": MODEL, "batch_size": 8, "effective_batch_size": 8})
        config = config and rules.resolve(vars(replace(config, **settings)))
        assert config
        base = load_base(
            source, "none", weight_dtype(config.precision), backend_of(device).torch_device
        )
        trainer = Trainer(make_trainable(base, config, 0), config, device, 0)
        meters = {name: ForgettingMeter(trainer, each, source) for name, each in samples.items()}
        schedule = Schedule(
            lambda done: data.train.stream(0).between(done, EXAMPLES), EXAMPLES, EXAMPLES, 0, []
        )
        run = TrainingLoop(trainer, schedule, TrainingState(), Path(os.devnull))
        list(run.steps(StopSwitch(None), math.inf))
        for name, meter in meters.items():
            found = meter.measure()
            assert found
            rises[name].append(found.value)
        print(
            settings, ", ".join(f"{name} {own[-1]:.3f}" for name, own in rises.items()), flush=True
        )
    built_in = rises.pop("built-in")
    for name, own in rises.items():
        print(f"Rank correlation with {name}: {spearmanr(built_in, own).statistic:.2f}")


if __name__ == "__main__":
    main()
