"""A checkpoint that also takes images or sound, trained on text alone.

It loads as its own class, so that an adapter's names fit that class.
"""

from typing import Any

from torch.nn import Module
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

_TOWERS = ("vision", "visual", "audio", "image", "projector", "connector")


def is_multimodal(config: PreTrainedConfig) -> bool:
    has_text_part = config.get_text_config() is not config and not config.is_encoder_decoder
    return has_text_part and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def loader_for(config: PreTrainedConfig) -> Any:
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def language_model_path(model: PreTrainedModel) -> str | None:
    """Where the language model lies inside a multimodal one."""
    if not is_multimodal(model.config):
        return None
    decoder = model.get_decoder()
    return next((name for name, module in model.named_modules() if module is decoder), None) or None


def drop_towers(model: PreTrainedModel) -> PreTrainedModel:
    """Small embedders stay, since some models look a part of their vocabulary up in them."""
    if path := language_model_path(model):
        owner: Module = model.get_submodule(path.rpartition(".")[0])
        for name, _ in list(owner.named_children()):
            if any(word in name for word in _TOWERS) and not name.startswith("embed_"):
                setattr(owner, name, None)
    return model
