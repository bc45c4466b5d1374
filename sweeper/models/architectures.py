"""The architectures that the fused layers are tested on, and how they differ.

Norm variants and soft-capping go wrong silently, so any other model takes the general path, which
checks each of its parts.
"""

import math
from dataclasses import dataclass

from transformers import PreTrainedConfig, PreTrainedModel


@dataclass(frozen=True)
class Architecture:
    """How a family differs from Llama."""

    norm_offset: float = 0.0  # a norm multiplies by this plus its weight
    sandwich_norms: bool = False  # a block's output is normalised too
    window_in_config: bool = False  # one sliding window for all layers, not one per layer


_GEMMA = Architecture(norm_offset=1.0, sandwich_norms=True)
ARCHITECTURES = {
    "llama": Architecture(),
    "mistral": Architecture(window_in_config=True),
    "qwen2": Architecture(),
    "qwen3": Architecture(),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "phi3": Architecture(window_in_config=True),
}
# Their activations pass fp16's largest number, 65,504 (transformers#36822).
OVERFLOW_FP16 = ("gemma3_text", "gemma3n_text")
SILU, GELU = "silu", "gelu_pytorch_tanh"


def activation(config: PreTrainedConfig) -> str | None:
    return getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", None)


def rope_switch(config: PreTrainedConfig) -> float:
    """The length above which long RoPE turns every position of a batch by other angles."""
    config = config.get_text_config()
    settings = getattr(config, "rope_parameters", None) or {}
    if settings.get("rope_type") != "longrope":
        return math.inf
    return float(settings["original_max_position_embeddings"])


def is_tested(model: PreTrainedModel) -> bool:
    config = model.config
    return (
        config.model_type in ARCHITECTURES
        and type(model).__module__.startswith("transformers.models.")
        and activation(config) in (SILU, GELU)
        and not getattr(config, "use_bidirectional_attention", False)
    )
