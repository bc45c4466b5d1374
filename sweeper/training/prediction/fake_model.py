"""A trial's model, adapters and quantization included, made of fake tensors."""

from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Parameter
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.integrations import replace_with_bnb_linear

from sweeper.core.internals import FakeTensorMode, real_paths_for_fake_tensors
from sweeper.core.knobs import TrialConfig
from sweeper.devices.device import Device
from sweeper.training.adapters import make_trainable
from sweeper.training.loading import make_ready, quantization_config
from sweeper.training.precision import weight_dtype

if TYPE_CHECKING:
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

# bitsandbytes' defaults: values that share a scale, and scales that share a scale of their own.
_BLOCK, _GROUP = 64, 256


def fake_model(
    skeleton: PreTrainedModel,
    depth: int | None,
    config: TrialConfig,
    mode: FakeTensorMode,
    kind: type[Device],
) -> PreTrainedModel:
    """`skeleton` cut to `depth` layers. It is built on meta, as building on fakes fails."""
    shape, dtype = deepcopy(skeleton.config), weight_dtype(config.precision)
    if depth:
        shape.num_hidden_layers = depth
        if "layer_types" in vars(shape) and shape.layer_types:
            shape.layer_types = shape.layer_types[:depth]
    with torch.device("meta"):
        remote = not type(skeleton).__module__.startswith("transformers.")  # so already trusted
        model = AutoModelForCausalLM.from_config(shape, dtype=dtype, trust_remote_code=remote)
        make_ready(model)
        if config.quantization != "none":
            head = [n for n, m in model.named_modules() if m is model.get_output_embeddings()]
            replace_with_bnb_linear(model, head, quantization_config(config.quantization, dtype))
            setattr(model, f"is_loaded_in_{4 if config.quantization == 'nf4' else 8}bit", True)
        # How the adapters start does not change what a step needs.
        with real_paths_for_fake_tensors():
            model = make_trainable(model, replace(config, lora_init="default"), seed=0)
    with mode:
        _swap_tensors(model, dtype, kind)
    return model


def _swap_tensors(model: PreTrainedModel, dtype: torch.dtype, kind: type[Device]) -> None:
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    fakes: dict[Tensor, Parameter] = {}  # Tied weights stay one tensor.
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            new = Parameter(torch.empty(old.shape, dtype=old.dtype), old.requires_grad)
            setattr(module, name, fakes.setdefault(old, new))
        for name, old in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.empty(old.shape, dtype=old.dtype))
        if isinstance(module, Linear4bit | Linear8bitLt) and module.bias is not None:
            module.bias = Parameter(torch.empty(module.bias.shape, dtype=dtype), False)
        if isinstance(module, Linear4bit):
            _pack_nf4(module, dtype)
        elif isinstance(module, Linear8bitLt):
            _pack_int8(module, kind)
        elif kind.fused_dropout and isinstance(module, torch.nn.Dropout) and module.p:
            module.__class__ = _FusedDropout


def _pack_nf4(module: "Linear4bit", dtype: torch.dtype) -> None:
    from bitsandbytes.functional import QuantState

    shape = torch.Size([module.out_features, module.in_features])
    blocks = -(-shape.numel() // _BLOCK)
    nested = QuantState(
        torch.empty(-(-blocks // _GROUP)),
        code=torch.empty(256),
        blocksize=_GROUP,
        dtype=torch.float32,
    )
    module.weight = Parameter(torch.empty(-(-shape.numel() // 2), 1, dtype=torch.uint8), False)
    module.weight.quant_state = QuantState(
        *(torch.empty(blocks, dtype=torch.uint8), shape, torch.empty(16), _BLOCK, "nf4", dtype),
        offset=torch.empty(()),
        state2=nested,
    )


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
