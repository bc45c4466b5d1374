"""Every knob, declared once. Checking, the columns and the duplicates check derive from this."""

import math
from dataclasses import dataclass, field, fields
from enum import Flag, auto
from typing import Any

from sweeper.errors import suggest

Value = bool | int | float | str


class Affects(Flag):
    LOSS = auto()
    COST = auto()  # speed and memory
    BOTH = LOSS | COST


@dataclass(frozen=True)
class Knob:
    default: Value
    affects: Affects
    help: str
    words: tuple[bool | str, ...] = ()
    number: type[int] | type[float] | None = None
    positive: bool = False
    below: float = math.inf
    free_text: bool = False

    def check(self, value: object) -> Value:
        """`value` in its standard spelling, or a ValueError that completes "<knob> ..."."""
        word = _spelling(value)
        if word in (words := {_spelling(w): w for w in self.words}):
            return words[word]
        if self.free_text and isinstance(value, str) and value.strip(", "):
            return ",".join(sorted({name.strip() for name in value.split(",")} - {""}))
        if self.number:
            return self._check_number(value)
        raise ValueError(f"cannot be {value!r}. {suggest(value, map(label, self.words))}")

    def _check_number(self, value: object) -> int | float:
        try:
            number = float(str(value))
        except ValueError:
            number = math.nan
        in_range = (number > 0 if self.positive else number >= 0) and number < self.below
        if in_range and (self.number is float or number.is_integer()):
            return int(number) if number.is_integer() else number
        rule = "a whole number" if self.number is int else "a number"
        rule += " above 0" if self.positive else " from 0"
        rule += f" and below {self.below:g}" if self.below < math.inf else ""
        rule += "".join(f", or {word}" for word in self.words)
        raise ValueError(f"must be {rule}, not {value!r}")


_SYNONYMS = {"yes": "true", "on": "true", "no": "false", "off": "false", "none": "false"}


def _spelling(value: object) -> str:
    word = str(value).strip().lower().replace("_", "-")
    return _SYNONYMS.get(word, word)


def label(value: object) -> str:
    """A value as it is written in YAML."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _knob(default: Value, affects: Affects, help: str, *words: bool | str, **rules: Any) -> Any:
    return field(default=default, metadata={"knob": Knob(default, affects, help, words, **rules)})


_LOSS, _COST, _BOTH = Affects.LOSS, Affects.COST, Affects.BOTH
_COUNT: dict[str, Any] = {"number": int, "positive": True, "below": 65537}


@dataclass(frozen=True)
class TrialConfig:
    """One point of the space. By the time that a trial runs, no value is `auto`, `r` or `2r`."""

    model: str
    batch_size: int = _knob(4, _COST, "Examples per forward pass.", **_COUNT)
    effective_batch_size: int = _knob(16, _BOTH, "Examples per optimizer step.", **_COUNT)
    method: str = _knob("lora", _BOTH, "What is trained.", "lora", "dora", "full")
    lora_rank: int = _knob(16, _BOTH, "Rank of the adapters.", **_COUNT)
    lora_alpha: float = _knob(
        32, _LOSS, "Adapters are scaled by alpha / rank.", "r", "2r", number=float, positive=True
    )
    lora_dropout: float = _knob(0, _BOTH, "Dropout on the adapters' input.", number=float, below=1)
    lora_targets: str = _knob(
        "all-linear", _BOTH, "Layers that get adapters.", "all-linear", "attention", free_text=True
    )
    lora_init: str = _knob("default", _BOTH, "How the adapters start.", "default", "olora", "pissa")
    quantization: str = _knob("none", _BOTH, "How the base is stored.", "none", "int8", "nf4")
    checkpointing: bool | str = _knob(
        False, _COST, "What is recomputed to save memory.", False, True, "selective", "offload"
    )
    learning_rate: float = _knob(2e-4, _LOSS, "The peak learning rate.", number=float)
    schedule: str = _knob("linear", _LOSS, "How the rate decays.", "linear", "cosine", "constant")
    warmup: float = _knob(0.05, _LOSS, "Share of the steps that warm up.", number=float, below=1)
    weight_decay: float = _knob(0, _LOSS, "Decay of the trained matrices.", number=float)
    max_grad_norm: float = _knob(1, _LOSS, "Gradient clipping; 0 is none.", number=float)
    optimizer: str = _knob(
        "adamw",
        _BOTH,
        "The optimizer.",
        *("adamw", "adamw_foreach", "adamw_8bit", "paged_adamw_8bit", "adafactor"),
    )
    precision: str = _knob(
        "auto",
        _BOTH,
        "The type of weights and arithmetic.",
        *("auto", "fp32", "bf16", "fp16", "bf16-mixed", "fp16-mixed"),
    )
    attention: str = _knob("auto", _COST, "The attention kernel.", "auto", "sdpa", "flash", "eager")
    kernels: str = _knob(
        "auto",
        _COST,
        "Fused layers and loss, or the stock ones.",
        "auto",
        "triton",
        "torch",
        "none",
    )
    padding_free: bool = _knob(True, _COST, "Lay a batch out as one flat row.", True, False)

    def values(self) -> dict[str, Value | None]:
        """The model and every knob, with None for those that do not apply."""
        unused = self.method == "full"
        return {k: None if unused and k.startswith("lora_") else v for k, v in vars(self).items()}


KNOBS: dict[str, Knob] = {f.name: f.metadata["knob"] for f in fields(TrialConfig) if f.metadata}
