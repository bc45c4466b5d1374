"""How a base is quantized as it loads, and what a checkpoint that is quantized already needs."""

from dataclasses import dataclass

import torch
from transformers import (
    BitsAndBytesConfig,
    FineGrainedFP8Config,
    Mxfp4Config,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.integrations import replace_with_bnb_linear

from sweeper.core.errors import InputError
from sweeper.core.files import Json
from sweeper.core.internals import kept_in_fp32
from sweeper.devices.kinds import HOST
from sweeper.models import experts

# These cannot be trained through, so they are expanded to the weights' type as they load.
EXPANDED = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


def stored_settings(config: PreTrainedConfig) -> Json:
    found = getattr(config, "quantization_config", None) or {}
    return found if isinstance(found, dict) else found.to_dict()


def stored_as(config: PreTrainedConfig, name: str = "This model") -> str | None:
    """`nf4` for any of bitsandbytes' 4-bit types, `int8`, a key of `EXPANDED`, or None."""
    if not (settings := stored_settings(config)):
        return None
    method = str(getattr(found := settings.get("quant_method", "bitsandbytes"), "value", found))
    if method == "bitsandbytes":
        return "nf4" if settings.get("load_in_4bit") else "int8"
    if method in EXPANDED:
        return method
    raise InputError(
        f"{name} is quantized with {method}, which sweeper cannot train through. Name the original "
        "model, or a copy in bitsandbytes' 4 or 8 bits, MXFP4 or fine-grained FP8."
    )


def quantization_config(quantization: str, dtype: torch.dtype) -> BitsAndBytesConfig | None:
    if quantization == "nf4":
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    return BitsAndBytesConfig(load_in_8bit=True) if quantization == "int8" else None


def use_quantized_layers(model: PreTrainedModel, settings: BitsAndBytesConfig) -> None:
    """Empty ones, in place of every linear layer but the head and any that the settings skip."""
    head = [name for name, each in model.named_modules() if each is model.get_output_embeddings()]
    replace_with_bnb_linear(model, settings.llm_int8_skip_modules or head, settings)
    setattr(model, f"is_loaded_in_{4 if settings.load_in_4bit else 8}bit", True)


def cast_the_rest(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """transformers leaves a quantized checkpoint's other weights in the type that it stores."""
    in_fp32 = kept_in_fp32(model, dtype)
    for name, parameter in model.named_parameters():
        if type(parameter) is torch.nn.Parameter and parameter.is_floating_point():
            is_kept = any(part in name for part in in_fp32)
            parameter.data = parameter.data.to(torch.float32 if is_kept else dtype)


def _cast_experts(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """transformers 5.17 expands MXFP4 experts to bf16, whatever type it was asked for."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if packed := experts.packed_stacks(module).get(name):
                packed.state.dtype = dtype
                parameter.data = parameter.new_zeros((), dtype=dtype).expand(parameter.shape)
            elif experts.is_stack(module, parameter):
                parameter.data = parameter.data.to(dtype)


@dataclass(frozen=True)
class Loading:
    options: Json  # for `from_pretrained`
    device: str
    afterwards: BitsAndBytesConfig | None = None  # transformers takes one quantizer at a time.
    expanded_dtype: torch.dtype | None = None

    def finish(self, model: PreTrainedModel) -> PreTrainedModel:
        if self.expanded_dtype:
            _cast_experts(model, self.expanded_dtype)
        if not self.afterwards:
            return model
        plain = dict(model.named_modules())
        use_quantized_layers(model, self.afterwards)
        for name, layer in model.named_modules():
            if (old := plain.pop(name)) is not layer:
                settings = {k: v for k, v in vars(layer.weight).items() if k != "requires_grad"}
                layer.weight = type(layer.weight)(old.weight.data, requires_grad=False, **settings)
                layer.bias = old.bias
                layer.to(self.device)  # which quantizes it
        return model.to(self.device)


def plan_loading(
    config: PreTrainedConfig, quantization: str, dtype: torch.dtype, device: str
) -> Loading:
    stored, wanted = stored_as(config), quantization_config(quantization, dtype)
    if stored in EXPANDED:
        expanding = EXPANDED[stored](dequantize=True)
        options = {"quantization_config": expanding, "device_map": {"": HOST if wanted else device}}
        return Loading(options, device, wanted, dtype)
    options = {"device_map": {"": device}}
    return Loading(options if stored else options | {"quantization_config": wanted}, device)
