"""Predicted peaks against this trainer's measured ones, and against a published A100 table."""

import csv
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sweeper.core.models import ModelSource
from sweeper.data.example import Example
from sweeper.data.sampled import DataSummary, Sample
from sweeper.devices.device import Device
from sweeper.devices.kinds import planned_gpu
from sweeper.runs.job import Job
from sweeper.spec.rules import Rules

ARCHITECTURES = ("llama", "qwen3", "gemma3_text", "gpt_neox")
_TEXT = [Example(np.zeros(4096, np.int32), np.arange(4096) > 0)]


def rows(lengths: list[int]) -> list[Example]:
    rng = np.random.default_rng(0)
    return [Example(rng.integers(0, 999, n, np.int32), np.arange(n) >= n // 4) for n in lengths]


def save_model(architecture: str, scale: int, folder: str) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = dict(hidden_size=128 * scale, intermediate_size=384 * scale, vocab_size=4096 * scale)
    shape |= dict(num_hidden_layers=8, num_attention_heads=4, num_key_value_heads=2)
    shape |= {} if architecture == "gpt_neox" else dict(head_dim=min(128, 32 * scale))
    config = AutoConfig.for_model(
        architecture, **shape, pad_token_id=0, bos_token_id=1, eos_token_id=2
    )
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def random_point(rng: random.Random, on_gpu: bool) -> dict[str, Any]:
    choices: dict[str, list[Any]] = dict(
        batch_size=[1, 2, 4, 8],
        effective_batch_size=[8],
        method=["lora", "lora", "full"],
        lora_rank=[4, 16, 64],
        lora_dropout=[0, 0, 0.1],
        lora_targets=["all-linear", "attention"],
        quantization=["none", "nf4", "int8"],
        checkpointing=[False, True, "selective", "offload"],
        optimizer=["adamw", "adamw_foreach", "adamw_8bit", "adafactor"],
        precision=["auto", "fp16", "bf16-mixed", "fp32"] if on_gpu else ["fp32"],
        attention=["auto", "auto", "eager"],
        kernels=["auto", "auto", "none"],
        padding_free=[True, False],
    )
    return {name: rng.choice(values) for name, values in choices.items()}


def against_measured(device: Device, each: int) -> list[float]:
    return [error for _, error in measured_errors(device, each)]


def measured_errors(device: Device, each: int) -> Iterator[tuple[str, float]]:
    """Each random configuration in words, and the relative error of its predicted peak."""
    from sweeper.measure.prediction.predictor import Predictor
    from sweeper.models.examining import examine
    from sweeper.runs.profiler import peak_bytes
    from sweeper.workers.base_cache import BaseCache
    from sweeper.workers.trial import TrialRun

    scale = 8 if device.accelerator else 1
    longest, held_out = rows([n * scale for n in range(96, 32, -8)]), rows([20])
    sample = Sample([], held_out, 1, longest, DataSummary(0, 0, 0, 0, 0, 0, ""))
    rng = random.Random(0)
    predictor = Predictor()
    bases = BaseCache(device)
    for architecture in ARCHITECTURES:
        with tempfile.TemporaryDirectory() as folder:
            save_model(architecture, scale, folder)
            source = ModelSource(architecture, folder)
            rules = Rules(device, {architecture: examine(source)})
            points = iter(lambda: random_point(rng, device.accelerator), None)
            configs = filter(None, (rules.resolve({"model": source.name} | it) for it in points))
            for _, config in zip(range(each), configs, strict=False):
                job = Job(config, source, sample, 0, device.total_bytes)
                measured = peak_bytes(job, TrialRun(job, bases, lambda _: None).build().trainer)
                bases.tidy()
                predicted = predictor.predict(source, config, device, longest, held_out).total_bytes
                error = predicted / measured - 1
                knobs = " ".join(
                    str(v) for v in config.values().values() if isinstance(v, str | bool)
                )
                size = f"{measured / 2**20:8.1f} MiB"
                print(f"{error:+7.2%} of {size}  {config.batch_size} {knobs}", flush=True)
                yield f"{config.batch_size} {knobs}", error


def speeds_against_table(table: Path, shapes: Path) -> list[float]:
    """The error of the estimate for each unquantized row that fitted."""
    from sweeper.devices.cuda.cards import known_gpu
    from sweeper.measure.prediction.predictor import Predictor

    (a100, rates), errors = known_gpu("a100-80gb"), []
    for row in csv.DictReader(table.read_text().splitlines()):
        if row["quantization"] == "none" and row["tokens_per_second"]:
            source, config = _as_published(row, shapes, a100)
            speed = Predictor().speed(source, config, a100, rates, _TEXT)
            errors.append(speed / float(row["tokens_per_second"]) - 1)
            case = f"{source.name} {row['method']} batch {row['batch_size']}"
            published = f"published {row['tokens_per_second']} ({errors[-1]:+.1%})"
            print(f"{case}: {speed:,.0f} tokens/s, {published}")
    return errors


def _as_published(row: dict[str, str], shapes: Path, device: Device) -> tuple[ModelSource, Any]:
    from sweeper.models.examining import examine

    source, batch = ModelSource(row["model"], str(shapes / row["model"])), int(row["batch_size"])
    point = dict(model=source.name, method=row["method"], kernels="none", checkpointing=True)
    point |= dict(batch_size=batch, effective_batch_size=batch, optimizer="adamw_foreach")
    point |= dict(lora_dropout=0.1, lora_targets="attention", padding_free=False)
    return source, Rules(device, {source.name: examine(source)}).resolve(point)


def against_table(table: Path, shapes: Path) -> list[tuple[float | None, bool]]:
    """For each unquantized row: the error if it fitted, and whether the verdict is right."""
    from sweeper.measure.prediction.predictor import Predictor

    a100 = planned_gpu(79 * 2**30, 8.0)
    predictor, results = Predictor(), []
    for row in csv.DictReader(table.read_text().splitlines()):
        if row["quantization"] != "none":
            continue
        (source, config), batch = _as_published(row, shapes, a100), row["batch_size"]
        gib = (
            predictor.predict(source, config, a100, _TEXT, [], stock_optimizer=True).total_bytes
            / 2**30
        )
        published = row["peak_allocated_gib"]
        error = gib / float(published) - 1 if published else None
        results.append((error, (gib <= 79) == (row["fits_80gb"] == "yes")))
        versus = f"{published} ({error:+.1%})" if published else "out of memory"
        print(f"{source.name} {row['method']} batch {batch}: {gib:.2f} GiB, published {versus}")
    return results
