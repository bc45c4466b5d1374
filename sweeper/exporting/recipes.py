"""A pick's configuration for TRL and for Axolotl, with what each cannot express."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sweeper.errors import InputError
from sweeper.knobs import TrialConfig
from sweeper.trial import ModelFacts

_OPTIMIZERS = {"adamw": "adamw_torch_fused", "adamw_foreach": "adamw_torch"}
_OPTIMIZERS["adamw_8bit"] = "adamw_bnb_8bit"
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass
class Recipe:
    config: TrialConfig
    facts: ModelFacts
    data: Path  # a folder with train.jsonl and test.jsonl
    max_length: int
    seed: int
    notes: list[str] = field(default_factory=list)

    def trl(self) -> dict[str, Any]:
        config = self.config
        if config.lora_init != "default":
            raise InputError(
                f"TRL's configuration has no setting for lora_init {config.lora_init}. "
                "Pick another trial, or export this one to axolotl."
            )
        weights = "fp32" if config.precision.endswith("mixed") else config.precision
        settings = {
            "model_name_or_path": self.facts.source.location,
            **self._source("model_revision"),
            "dataset_name": str(self.data),
            "max_length": self.max_length,
            "dtype": _DTYPES[weights],
            "per_device_train_batch_size": config.batch_size,
            "per_device_eval_batch_size": config.batch_size,
            "optim": _OPTIMIZERS.get(config.optimizer, config.optimizer),
            "lr_scheduler_type": self._schedule(),
            "warmup_steps": config.warmup,  # Below 1, it is a share.
            "num_train_epochs": 1,
            "eval_strategy": "epoch",
            **self._common(),
        }
        if config.method != "full":
            settings |= {"use_peft": True, "use_dora": config.method == "dora", **self._lora()}
        if config.quantization == "nf4":
            settings |= {"bnb_4bit_quant_type": "nf4", "use_bnb_nested_quant": True}
        return settings

    def axolotl(self) -> dict[str, Any]:
        config = self.config
        # With no type, a data set is taken as already tokenized.
        train, test = (
            {"path": str(self.data / f"{name}.jsonl"), "ds_type": "json", "split": "train"}
            for name in ("train", "test")
        )
        settings = {
            "base_model": self.facts.source.location,
            **self._source("revision_of_model"),
            "datasets": [train],
            "test_datasets": [test],
            "sequence_len": self.max_length,
            "sample_packing": False,
            "micro_batch_size": config.batch_size,
            "eval_batch_size": config.batch_size,
            "optimizer": _OPTIMIZERS.get(config.optimizer, config.optimizer),
            "lr_scheduler": self._schedule(),
            "warmup_ratio": config.warmup,
            "num_epochs": 1,
            **self._common(),
        }
        if config.precision.endswith("mixed"):
            self.notes.append(f"The pick held fp32 weights ({config.precision}); this may not.")
        if config.checkpointing == "offload":
            settings["activation_offloading"] = True
        if config.method != "full":
            settings |= {"adapter": "qlora" if config.quantization == "nf4" else "lora"}
            settings |= {"peft_use_dora": config.method == "dora", **self._lora()}
        if config.lora_init != "default":
            settings["peft_init_lora_weights"] = config.lora_init
        return settings

    def _source(self, revision_key: str) -> dict[str, Any]:
        source = self.facts.source
        revision = {} if Path(source.location).is_absolute() else {revision_key: source.revision}
        return revision | ({"trust_remote_code": True} if source.trust_remote_code else {})

    def _schedule(self) -> str:
        schedule = self.config.schedule
        return "constant_with_warmup" if schedule == "constant" else schedule

    def _common(self) -> dict[str, Any]:
        config = self.config
        batches = math.ceil(config.effective_batch_size / config.batch_size)
        if (step := batches * config.batch_size) != config.effective_batch_size:
            self.notes.append(
                f"A step has {step} examples here, and had {config.effective_batch_size}."
            )
        if config.checkpointing == "selective":
            self.notes.append("checkpointing selective becomes checkpointing of whole layers.")
        if config.method == "full" and config.precision == "bf16":
            self.notes.append(
                "The pick rounded its bf16 updates stochastically. This rounds them to the nearest,"
                " so at a low learning rate it learns far less. Prefer float32 weights here."
            )
        return {
            "gradient_accumulation_steps": batches,
            "learning_rate": float(config.learning_rate),
            "weight_decay": float(config.weight_decay),
            "max_grad_norm": float(config.max_grad_norm),
            "gradient_checkpointing": bool(config.checkpointing),
            "bf16": config.precision.startswith("bf16"),
            "fp16": config.precision.startswith("fp16"),
            "attn_implementation": "eager" if config.attention == "eager" else "sdpa",
            "load_in_4bit": config.quantization == "nf4",
            "load_in_8bit": config.quantization == "int8",
            "seed": self.seed,
            "output_dir": "exported-model",
        }

    def _lora(self) -> dict[str, Any]:
        config = self.config
        alpha = max(1, round(config.lora_alpha))
        if alpha != config.lora_alpha:
            self.notes.append(f"lora_alpha was {config.lora_alpha:g}, and must be whole here.")
        return {
            "lora_r": config.lora_rank,
            "lora_alpha": alpha,
            "lora_dropout": float(config.lora_dropout),
            "lora_target_modules": self._targets(),
        }

    def _targets(self) -> list[str]:
        targets = self.config.lora_targets
        if targets not in ("all-linear", "attention"):
            return targets.split(",")
        if targets == "all-linear" and self.facts.stacked_experts:
            self.notes.append("The pick also adapted the experts and their router; this does not.")
        paths = self.facts.attention_layers if targets == "attention" else self.facts.linear_layers
        # The part after the layer's number names the same module in every layer.
        return list(dict.fromkeys(re.sub(r".*\.\d+\.", "", path) for path in paths))
