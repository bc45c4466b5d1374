"""A trial's model, adapters and quantization included, made of fake tensors."""

from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Parameter
from transformers import BitsAndBytesConfig, PreTrainedModel

from sweeper.core.internals import FakeTensorMode, real_paths_for_fake_tensors
from sweeper.core.knobs import TrialConfig
from sweeper.core.models import ModelSource
from sweeper.devices.device import Device
from sweeper.models import experts, quantizing
from sweeper.models.adapters import make_trainable
from sweeper.models.loading import build_on_meta, make_ready
from sweeper.models.precision import weight_dtype

if TYPE_CHECKING:
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

# bitsandbytes' defaults: values that share a scale, and scales that share a scale of their own.
_BLOCK, _GROUP = 64, 256


def fake_model(
    skeleton: PreTrainedModel,
    source: ModelSource,
    depth: int | None,
    config: TrialConfig,
    mode: FakeTensorMode,
    kind: type[Device],
) -> PreTrainedModel:
    """`skeleton` cut to `depth` layers. It is built on meta, as building on fakes fails."""
    shape, dtype = deepcopy(skeleton.config), weight_dtype(config.precision)
    if depth:
        text = shape.get_text_config()
        text.num_hidden_layers = depth
        if "layer_types" in vars(text) and text.layer_types:
            text.layer_types = text.layer_types[:depth]
    settings = quantizing.quantization_config(config.quantization, dtype)
    if quantizing.stored_as(shape) == config.quantization:
        settings = BitsAndBytesConfig.from_dict(quantizing.stored_settings(shape))
    with torch.device("meta"):
        model = make_ready(build_on_meta(shape, dtype, source.trust_remote_code))
        if settings:
            quantizing.use_quantized_layers(model, settings)
        # How the adapters start does not change what a step needs.
        with real_paths_for_fake_tensors():
            model = make_trainable(model, replace(config, lora_init="default"), 0, source)
    with mode:
        _swap_tensors(model, dtype, kind)
        if config.quantization == "nf4":
            _pack_experts(model)
    return model


def _swap_tensors(model: PreTrainedModel, dtype: torch.dtype, kind: type[Device]) -> None:
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    fakes: dict[Tensor, Parameter] = {}  # Tied weights stay one tensor.
    for module in model.modules():
        nested = getattr(getattr(module, "weight", None), "compress_statistics", True)
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            new = Parameter(torch.empty(old.shape, dtype=old.dtype), old.requires_grad)
            setattr(module, name, fakes.setdefault(old, new))
        for name, old in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.empty(old.shape, dtype=old.dtype))
        if isinstance(module, Linear4bit | Linear8bitLt) and module.bias is not None:
            module.bias = Parameter(torch.empty(module.bias.shape, dtype=dtype), False)
        if isinstance(module, Linear4bit):
            _pack_nf4(module, dtype, nested)
        elif isinstance(module, Linear8bitLt):
            _pack_int8(module, kind)
        elif kind.fused_dropout and isinstance(module, torch.nn.Dropout) and module.p:
            module.__class__ = _FusedDropout


def _pack_experts(model: PreTrainedModel) -> None:
    for module in model.modules():
        for name, stack in list(module.named_parameters(recurse=False)):
            if experts.is_stack(module, stack):
                packed = experts.PackedStack(*_nf4(stack.shape, stack.dtype))
                setattr(module, name, experts.set_packed(module, name, packed, stack))
    experts.expand_when_called(model)


def _pack_nf4(module: "Linear4bit", dtype: torch.dtype, nested: bool) -> None:
    packed, state = _nf4(torch.Size([module.out_features, module.in_features]), dtype, nested)
    module.weight = Parameter(packed, False)
    module.weight.quant_state = state


def _nf4(shape: torch.Size, dtype: torch.dtype, nested: bool = True) -> tuple[Tensor, object]:
    from bitsandbytes.functional import QuantState

    blocks = -(-shape.numel() // _BLOCK)
    packed = torch.empty(-(-shape.numel() // 2), 1, dtype=torch.uint8)
    settings = shape, torch.empty(16), _BLOCK, "nf4", dtype
    if not nested:
        return packed, QuantState(torch.empty(blocks), *settings)
    groups = torch.empty(-(-blocks // _GROUP))
    inner = QuantState(groups, code=torch.empty(256), blocksize=_GROUP, dtype=torch.float32)
    scales = torch.empty(blocks, dtype=torch.uint8)
    return packed, QuantState(scales, *settings, offset=torch.empty(()), state2=inner)


def _pack_int8(module: "Linear8bitLt", kind: type[Device]) -> None:
    codes = torch.empty(module.out_features, module.in_features, dtype=torch.int8)
    module.weight = Parameter(codes, False)
    module.weight.CB = None
    module.state.CB, module.state.SCB = codes, torch.empty(module.out_features)
    if kind.int8_products:
        # This selects the GPU's path, less the few outlier columns, which depend on the data.
        module.training, module.state.threshold = False, 0.0


class _FusedDropout(torch.nn.Dropout):
    """A GPU keeps a mask of bytes, where a CPU keeps one of floats."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.native_dropout(input, self.p, True)[0] if self.training else input
