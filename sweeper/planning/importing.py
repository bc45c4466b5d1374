"""Read today's settings from a TRL, Axolotl or LLaMA-Factory file."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from sweeper.core.errors import InputError, first_line
from sweeper.core.files import Json
from sweeper.core.knobs import KNOBS
from sweeper.spec.yaml_file import read_yaml

# What each tool does where its file is silent, under transformers' names.
_TRAINER = dict(per_device_train_batch_size=8, gradient_accumulation_steps=1, num_train_epochs=3)
_DEFAULTS: dict[str, Json] = {
    "TRL": _TRAINER
    | dict(learning_rate=2e-5, lora_r=16, lora_alpha=32, lora_dropout=0.05, max_length=1024)
    | dict(gradient_checkpointing=True, lora_target_modules=["q_proj", "v_proj"]),
    "Axolotl": dict(per_device_train_batch_size=1, gradient_accumulation_steps=1)
    | dict(num_train_epochs=1, lr_scheduler_type="cosine", max_length=512),
    "LLaMA-Factory": _TRAINER
    | dict(learning_rate=5e-5, lora_r=8, lora_alpha="2r", max_length=2048)
    | dict(gradient_checkpointing=True, finetuning_type="lora"),
}
_TRL_PAIR_RATE = 1e-6
# Other spellings of those names.
_SYNONYMS = {knob.axolotl: knob.trl for knob in KNOBS.values() if knob.axolotl and knob.trl} | {
    "base_model": "model_name_or_path",
    "sequence_len": "max_length",
    "cutoff_len": "max_length",
    "max_seq_length": "max_length",
    "lora_rank": "lora_r",
    "lora_target": "lora_target_modules",
    "peft_use_dora": "use_dora",
    "warmup_ratio": "warmup_ratio",
    "adapter": "adapter",
    "lora_model_dir": "adapter_name_or_path",
    "pref_beta": "beta",
    "pref_loss": "loss_type",
    "dpo_beta": "beta",
}
_AS_THEY_ARE = ("lora_rank", "lora_alpha", "lora_dropout", "learning_rate", "weight_decay")
_OPTIMIZERS = {"adamw_torch": "adamw", "adamw_torch_fused": "adamw", "adamw_bnb_8bit": "adamw_8bit"}
# Keys that start so say where output goes or how often, and change no result.
_BOOKKEEPING = (
    *("output_dir", "logging_", "save", "eval_s", "evals_", "report_to", "wandb_", "hub_", "push_"),
    *("overwrite_", "plot_", "do_", "run_name", "dataloader_", "preprocessing_", "ddp_", "strict"),
    *("dataset_prepared", "dataset_num", "per_device_eval", "eval_batch", "resume_from"),
)


@dataclass
class Imported:
    tool: str
    model: str | None = None
    top: Json = field(default_factory=dict)  # other keys at the top of a space
    data: Json = field(default_factory=dict)
    baseline: Json = field(default_factory=dict)
    epochs: float = 1
    left_out: list[str] = field(default_factory=list)


def read_settings(path: Path) -> Imported:
    _, text = read_yaml(path)  # This checks its size and syntax, and leaves every value as text.
    try:
        written = yaml.safe_load(text)  # as those tools read it
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path}: not valid YAML: {first_line(error)}") from None
    if not isinstance(written, dict) or not {"base_model", "model_name_or_path"} & set(written):
        raise InputError(
            f"{path} names no base_model or model_name_or_path, so it is not a TRL, Axolotl or "
            "LLaMA-Factory file."
        )
    is_factory = {"stage", "finetuning_type", "cutoff_len", "template"} & set(written)
    tool = "Axolotl" if "base_model" in written else "LLaMA-Factory" if is_factory else "TRL"
    try:
        return _Reader(tool, written, path.expanduser().parent).read()
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is not as {tool} would take it: {error}") from None


class _Reader:
    """Each key is taken at most once, and those that are left are named."""

    def __init__(self, tool: str, written: Mapping[str, Any], folder: Path) -> None:
        given = {key: value for key, value in written.items() if value is not None}
        self._names = {_SYNONYMS.get(key, key): key for key in given}
        self._left = _DEFAULTS[tool] | {name: given[key] for name, key in self._names.items()}
        self._found, self._folder = Imported(tool), folder
        if tool == "TRL" and "beta" in given and "learning_rate" not in given:
            self._left["learning_rate"] = _TRL_PAIR_RATE

    def read(self) -> Imported:
        found = self._found
        found.model = self._located(self._take("model_name_or_path"))
        found.epochs = float(self._take("num_train_epochs"))
        found.top = {
            key: value for key in ("seed", "trust_remote_code") if (value := self._take(key))
        }
        if adapter := self._take("adapter_name_or_path"):
            found.top["adapter"] = self._located(adapter)
        found.data = {"max_length": self._take("max_length")} | self._data()
        self._method()
        self._training()
        self._preference()
        if self._left.get("stage") == "sft":
            self._take("stage")
        found.left_out += [
            f"{self._names[name]}: {json.dumps(value, default=str)}"
            for name, value in self._left.items()
            if name in self._names and value is not False and not name.startswith(_BOOKKEEPING)
        ]
        return found

    def _take(self, name: str, default: Any = None) -> Any:
        return self._left.pop(name, default)

    def _set(self, knob: str, value: object) -> None:
        try:
            self._found.baseline[knob] = KNOBS[knob].check(value)
        except ValueError:
            self._found.left_out.append(f"{knob}: {value}")

    def _method(self) -> None:
        adapter, kind = self._take("adapter"), self._take("finetuning_type")
        has_adapter = self._take("use_peft") or adapter in ("lora", "qlora") or kind == "lora"
        self._set(
            "method",
            ("dora" if self._take("use_dora") else "lora")
            if has_adapter
            else kind or adapter or "full",
        )
        bits = self._take("quantization_bit")
        four, eight = (
            self._take("load_in_4bit") or bits == 4,
            self._take("load_in_8bit") or bits == 8,
        )
        self._set("quantization", "nf4" if four else "int8" if eight else "none")
        for name, usual in (("bnb_4bit_quant_type", "nf4"), ("use_bnb_nested_quant", True)):
            if self._left.get(name) == usual:
                self._take(name)
        targets, is_all = self._take("lora_target_modules", "all"), self._take("lora_target_linear")
        names = ",".join(targets) if isinstance(targets, list) else str(targets)
        for knob in _AS_THEY_ARE:
            value = self._take(str(KNOBS[knob].trl))
            if value is not None and (has_adapter or not KNOBS[knob].adapters_only):
                self._set(knob, value)
        if has_adapter:
            self._set("lora_targets", "all-linear" if is_all or names == "all" else names)

    def _training(self) -> None:
        batch = int(self._take("per_device_train_batch_size"))
        self._set("batch_size", batch)
        self._set("effective_batch_size", batch * int(self._take("gradient_accumulation_steps")))
        is_on = self._take("gradient_checkpointing") and not self._take(
            "disable_gradient_checkpointing"
        )
        self._set("checkpointing", bool(is_on))
        self._set(
            "schedule", self._take("lr_scheduler_type", "linear").removesuffix("_with_warmup")
        )
        # A count of steps is a share only of one length, so it is named as left out.
        steps = self._left.get("warmup_steps", 0)
        self._set(
            "warmup",
            self._take("warmup_ratio") or (self._take("warmup_steps", 0) if steps < 1 else 0),
        )
        self._set("max_grad_norm", self._take("max_grad_norm", 1))
        optimizer = self._take("optim", "adamw")
        self._set("optimizer", _OPTIMIZERS.get(optimizer, optimizer))
        # These come to what the device does best, which `auto` chooses too.
        for name in (
            "bf16",
            "fp16",
            "tf32",
            "flash_attention",
            "flash_attn",
            "attn_implementation",
        ):
            self._take(name)

    def _preference(self) -> None:
        if beta := self._take("beta"):
            self._set("dpo_beta", beta)
        kind = self._left.get("loss_type")
        kind = kind[0] if isinstance(kind, list) and len(kind) == 1 else kind
        if kind in ("dpo", "sigmoid", "ipo", "simpo"):
            self._take("loss_type")
            self._set("dpo_loss", "sigmoid" if kind == "dpo" else kind)
        is_dpo_stage = self._left.get("stage") == "dpo" and self._take("stage")
        if is_dpo_stage or {"dpo_beta", "dpo_loss"} & set(self._found.baseline):
            self._found.data["chosen"] = "chosen"  # even if the file has supervised answers too

    def _data(self) -> Json:
        found: Json = {}
        if share := self._take("val_set_size") or self._take("val_size"):
            if share < 1:
                found["eval"] = share
            else:
                self._found.left_out.append(f"a held-out set of {share} rows")
        if name := self._take("dataset_name"):
            subset = self._take("dataset_config")
            return found | {"train": self._located(name)} | ({"subset": subset} if subset else {})
        if listed := self._left.get("datasets"):
            if all(set(each) <= {"path", "type", "ds_type", "split"} for each in listed):
                self._take("datasets")
            if kinds := {str(each["type"]) for each in listed if each.get("type")} - {
                "chat_template"
            }:
                self._found.left_out.append(
                    f"the prompt format of datasets' type: {', '.join(kinds)}"
                )
            return found | {"train": [self._located(each["path"]) for each in listed]}
        folder = self._located(self._take("dataset_dir", "data"))
        with suppress(OSError, KeyError, ValueError):
            known = json.loads(Path(folder, "dataset_info.json").read_text(encoding="utf-8"))
            names = [name.strip() for name in self._left["dataset"].split(",")]
            found["train"] = [str(Path(folder, known[name]["file_name"])) for name in names]
            self._take("dataset")
        return found

    def _located(self, name: object) -> str:
        """From the working folder, as these tools read it, or else from beside the file."""
        beside = self._folder / str(name)
        return str(beside if beside.exists() and not Path(str(name)).exists() else name)
