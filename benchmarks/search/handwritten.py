"""The script that sweeper replaces: Optuna's TPE over TRL trainings, with OOM pruned.

It is given every advantage that a careful author could add: one warm process, multivariate TPE that
learns from a constraint, and no second run of a configuration that the sampler repeats.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import optuna

from benchmarks.contenders import peer_settings
from sweeper.data.example import Example

Numbers = tuple[float, float, float]


def search(
    knobs: dict[str, list[Any]], seed: int, trial: Callable[[dict[str, Any]], Numbers | None]
) -> Iterator[dict[str, Any]]:
    """Yields each new point once `trial` has run it. None from `trial` means out of memory."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True)
    study = optuna.create_study(directions=["maximize", "minimize", "minimize"], sampler=sampler)
    results: dict[str, Numbers | None] = {}
    for _ in range(600):
        asked = study.ask()
        point = {name: asked.suggest_categorical(name, values) for name, values in knobs.items()}
        if str(point) not in results:
            results[str(point)] = trial(point)
            yield point
        numbers = results[str(point)]
        asked.set_constraint("memory", float(numbers is None))
        study.tell(asked, numbers, None if numbers else optuna.trial.TrialState.PRUNED)


def trl_trial(
    model: str, point: dict[str, Any], step: int, train: list[Example], held_out: list[Example]
) -> dict[str, float]:
    """The seconds that loading, training and evaluating take under TRL, and the eval loss."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
    from trl import SFTConfig, SFTTrainer

    from sweeper.models.quantizing import quantization_config

    def rows(examples: list[Example]) -> Any:
        labels = [np.where(it.trained, it.tokens, -100).tolist() for it in examples]
        return Dataset.from_dict(
            {"input_ids": [it.tokens.tolist() for it in examples], "labels": labels}
        )

    start, batch = time.perf_counter(), point["batch_size"]
    quantization = quantization_config(point["quantization"], torch.float32)
    with tempfile.TemporaryDirectory() as out:
        settings = peer_settings(out, "fp32", step, batch) | dict(num_train_epochs=1, use_cpu=True)
        settings |= dict(learning_rate=point["learning_rate"], lr_scheduler_type="linear")
        settings |= dict(
            gradient_checkpointing=point["checkpointing"], per_device_eval_batch_size=batch
        )
        trainer = SFTTrainer(
            AutoModelForCausalLM.from_pretrained(
                model, dtype=torch.float32, quantization_config=quantization, device_map="cpu"
            ),
            SFTConfig(**settings),
            train_dataset=rows(train),
            eval_dataset=rows(held_out),
            processing_class=AutoTokenizer.from_pretrained(model),
            peft_config=LoraConfig(
                r=point["lora_rank"], lora_alpha=32, target_modules="all-linear"
            ),
        )
        trainer.remove_callback(PrinterCallback)
        loaded = time.perf_counter()
        trainer.train()
        trained = time.perf_counter()
        loss = trainer.evaluate()["eval_loss"]
    evaluated = time.perf_counter()
    return dict(load=loaded - start, train=trained - loaded, eval=evaluated - trained, loss=loss)
