"""Preference training beside TRL's `DPOTrainer`: three trainings on the same pairs, as in a sweep.

The reference's pass counts once for each, where the trainer can keep its result. Each runs in a
process of its own.
"""

import argparse
import json
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks import contenders
from benchmarks.trainers import in_new_process
from benchmarks.workloads import ALPHA, LEARNING_RATE, RANK, now

_TRIALS = 3
_SETTINGS: dict[str, dict[str, Any]] = {
    "sweeper": {},
    "TRL at its defaults": dict(gradient_checkpointing=True),
    "TRL, reference kept": dict(precompute_ref_log_probs=True),
    "TRL, reference kept, a pair a batch": dict(precompute_ref_log_probs=True, batch=1),
}


def measure(name: str, model: str, rows: list[dict[str, str]], metered: bool) -> dict[str, float]:
    """The seconds of the reference's pass and of one step, its loss, and its peak."""
    from sweeper.devices.opening import open_device

    device = open_device("auto")
    precision = "bf16" if device.accelerator else "fp32"
    base = contenders.load("sweeper", model, precision, "none")
    with tempfile.TemporaryDirectory() as scratch:
        train = _ours if name == "sweeper" else _trl
        return train(base, model, precision, rows, Path(scratch), metered, **_SETTINGS[name])


def _ours(
    base: Any, model: str, precision: str, rows: list[Any], scratch: Path, metered: bool
) -> Any:
    from transformers import AutoTokenizer

    from sweeper.data.split import split
    from sweeper.spec.load import spec_from_dict

    (path := scratch / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    spec = spec_from_dict({"model": "-", "data": {"train": path, "eval": path, "max_length": 1024}})
    pairs = list(split(spec.data, 0, AutoTokenizer.from_pretrained(model))[0].examples())
    knobs = dict(batch_size=len(pairs), precision=precision, dpo_loss="sigmoid")
    trainer = contenders.our_trainer(base, model, 1024, **knobs)
    start = now()
    trainer.prepare(pairs)
    reference = now() - start
    trainer.step(pairs, LEARNING_RATE)
    watch = contenders.Watch(trainer.model, metered)
    watch.begin([*contenders.state_of(trainer.optimizer), *trainer.loss.working_tensors])
    loss = trainer.step(pairs, LEARNING_RATE)
    watch.end()
    return vars(watch.result(loss)) | {"reference": reference}


def _trl(
    base: Any, model: str, precision: str, rows: list[Any], scratch: Path, metered: bool, **own: Any
) -> Any:
    import peft
    import transformers
    import trl
    from datasets import Dataset

    lora = peft.LoraConfig("CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    contenders.same_adapters(adapted := peft.get_peft_model(base, lora))
    watch = contenders.Watch(adapted, metered)

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **known: Any) -> None:
            if state.global_step == 1:
                watch.begin(contenders.state_of(known["optimizer"]))
            else:
                watch.end()
            control.should_log = True

    settings = contenders.peer_settings(
        str(scratch), precision, len(rows), own.pop("batch", len(rows))
    )
    config = trl.DPOConfig(**settings | dict(max_steps=2, gradient_checkpointing=False) | own)
    tokenizer, data = transformers.AutoTokenizer.from_pretrained(model), Dataset.from_list(rows)
    start = now()
    trainer = trl.DPOTrainer(
        adapted, args=config, train_dataset=data, processing_class=tokenizer, callbacks=[Timer()]
    )
    reference = now() - start if config.precompute_ref_log_probs else 0
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    loss = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1]
    return vars(watch.result(loss)) | {"reference": reference}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSONL with prompt, chosen and rejected as text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--pairs", type=int, default=4, help="in the one step; default: 4")
    args = parser.parse_args()
    with args.data.open(encoding="utf-8") as file:
        rows = list(map(json.loads, islice(file, args.pairs)))
    ours = None
    for name in _SETTINGS:
        timed, metered = (in_new_process(measure, name, args.model, rows, m) for m in (False, True))
        seconds = timed["reference"] + _TRIALS * timed["seconds"]
        mebibytes = metered["peak_bytes"] / 2**20
        ours = ours or (seconds, mebibytes)
        print(
            f"{name}: {seconds:.1f} s, {mebibytes:,.0f} MiB above the weights, loss "
            f"{timed['loss']:.4f}. Ours is {seconds / ours[0]:.2f}x, in {ours[1] / mebibytes:.0%}.",
            flush=True,
        )


if __name__ == "__main__":
    main()
