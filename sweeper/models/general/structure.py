"""Which lean parts a model seems to allow, by its modules alone. `check.py` then tries each."""

from dataclasses import dataclass, field
from inspect import signature
from typing import Any

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from sweeper.core.internals import passes_keywords_to_attention
from sweeper.models.head import LogitRule, plain_head

# The layers that read a gated MLP's input, and the one that gives its output.
_MLP_FORMS = (
    (("gate_proj", "up_proj"), "down_proj"),
    (("gate_up_proj",), "down_proj"),
    (("w1", "w3"), "w2"),
    (("input_linear",), "output_linear"),
)
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}


@dataclass(frozen=True)
class Parts:
    head: LogitRule | None = None  # The loss takes chunks of the trained positions.
    flat: bool = False
    held_prefix: bool = False  # A prefix can be computed once for several micro-batches.
    mlps: dict[str, bool] = field(default_factory=dict)  # by path: whether it gates by GELU
    norms: dict[str, float] = field(default_factory=dict)  # by path: what is added to its weight
    adapters: bool = False  # LoRA layers keep only their input and their low-rank activations.

    def __str__(self) -> str:
        names = {
            "chunked loss": self.head,
            "padding-free batches": self.flat,
            "fused MLPs": self.mlps,
            "fused norms": self.norms,
            "fused adapters": self.adapters,
        }
        off = [name for name, part in names.items() if not part]
        if not off:
            return "Every speed-up that was checked on this architecture is on."
        return f"Its architecture takes no {', no '.join(off)}, which costs some speed or memory."


def by_structure(model: PreTrainedModel) -> Parts:
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None) or 0.0
    modules = dict(model.named_modules())
    return Parts(
        head=LogitRule(softcap=cap) if plain_head(model.get_output_embeddings()) else None,
        flat=mixes_only_by_attention(model),
        mlps={name: False for name, module in modules.items() if mlp_layers(module)},
        norms={name: 0.0 for name, module in modules.items() if _is_norm(module)},
        adapters=True,
    )


def mixes_only_by_attention(model: PreTrainedModel) -> bool:
    """A convolution or a recurrence would carry one example's tokens into the next."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    has_convolution = any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
    return (
        passes_keywords_to_attention(model) and kinds <= _ATTENTION_LAYERS and not has_convolution
    )


def mlp_layers(module: Module) -> tuple[list[Any], Any] | None:
    """Its inputs' layers and its output's, if it has those weights and no other."""
    if not any(hasattr(module, output) for _, output in _MLP_FORMS):
        return None
    owners = {name.partition(".")[0] for name, _ in module.named_parameters()}
    for inputs, output in _MLP_FORMS:
        if owners == {*inputs, output} and _takes_one_input(module):
            layers = [getattr(module, name) for name in (*inputs, output)]
            if all(map(is_linear, layers)):
                return layers[:-1], layers[-1]
    return None


def is_linear(module: Any) -> bool:
    """A plain or quantized linear layer, or peft's adapter around one."""
    layer = getattr(module, "base_layer", module)
    is_known = type(layer) is torch.nn.Linear or type(layer).__module__.startswith("bitsandbytes")
    return is_known and isinstance(layer, torch.nn.Linear)


def _is_norm(module: Module) -> bool:
    weights = dict(module.named_parameters(recurse=False))
    has_epsilon = hasattr(module, "eps") or hasattr(module, "variance_epsilon")
    is_shaped = set(weights) == {"weight"} and weights["weight"].ndim == 1
    is_rms = "rms" in type(module).__name__.lower() and not any(module.children())
    return has_epsilon and is_shaped and is_rms and _takes_one_input(module)


def _takes_one_input(module: Module) -> bool:
    return len(signature(type(module).forward).parameters) == 2
