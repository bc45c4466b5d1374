"""NF4 for a mixture's experts, which are stacked in one parameter that bitsandbytes passes over.

The parameter is replaced by one of the same shape that takes no memory, so peft can still adapt it.
Each call expands one layer's stacks, and backward expands them again, so no expansion outlives it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.checkpoint import checkpoint

from sweeper.core.errors import InputError
from sweeper.core.internals import without_allocator_warmup

_ATTRIBUTE = "nf4_stacks"
_MOST_VALUES = 2**31 - 1  # bitsandbytes counts in 32 bits
_NO_LOADING_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"


@dataclass
class PackedStack:
    packed: Tensor
    state: Any  # bitsandbytes' `QuantState`

    def expanded(self) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.packed, self.state)


def is_stack(module: Module, parameter: Tensor) -> bool:
    return parameter.ndim == 3 and "expert" in type(module).__name__.lower()


def packed_stacks(module: Module) -> dict[str, PackedStack]:
    return vars(module).get(_ATTRIBUTE, {})


def set_packed(module: Module, name: str, stack: PackedStack, like: Tensor) -> Parameter:
    """Returns the parameter that stands in for it."""
    vars(module).setdefault(_ATTRIBUTE, {})[name] = stack
    nothing = torch.zeros((), dtype=like.dtype, device=stack.packed.device)
    return Parameter(nothing.expand(like.shape), requires_grad=False)


@contextmanager
def packed_as_they_load(device: str) -> Iterator[None]:
    """So the device never holds more than one stack unpacked."""

    def pack(module: Module, name: str, parameter: Parameter) -> Any:
        from bitsandbytes.functional import quantize_4bit

        if parameter.is_meta or not is_stack(module, parameter):
            return None
        if parameter.numel() > _MOST_VALUES:
            raise InputError(
                f"A stack of experts has {parameter.numel():,} values, too many for NF4."
            )
        values = parameter.data.to(device).contiguous()
        stack = PackedStack(*quantize_4bit(values, compress_statistics=True, quant_type="nf4"))
        stand_in = set_packed(module, name, stack, parameter)
        vars(stand_in).update(vars(parameter))  # transformers marks what it has loaded.
        return stand_in

    with (
        register_module_parameter_registration_hook(pack),
        without_allocator_warmup(),
        _one_weight_at_a_time(),
    ):
        yield


@contextmanager
def _one_weight_at_a_time() -> Iterator[None]:
    """transformers' threads would put every weight on the device before the first one is packed.

    It does without them only if it quantizes the model itself, and so not for a 4-bit checkpoint.
    It reads the variable at each load, so no process has to be started with it.
    """
    previous = os.environ.get(_NO_LOADING_THREADS)
    os.environ[_NO_LOADING_THREADS] = "1"
    try:
        yield
    finally:
        if previous is None:
            del os.environ[_NO_LOADING_THREADS]
        else:
            os.environ[_NO_LOADING_THREADS] = previous


def expand_when_called(model: Module) -> None:
    """Call it again once adapters are added, since their wrappers must see the expanded stacks."""
    for module in model.modules():
        if packed_stacks(_innermost(module)):
            module.forward = partial(_forward, module)


def _innermost(module: Any) -> Module:
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def _forward(module: Module, *arguments: object, **keywords: Any) -> object:
    if getattr(_innermost(module), "is_expanded", False):
        return type(module).forward(module, *arguments, **keywords)
    return checkpoint(partial(_expanded_call, module), *arguments, use_reentrant=False, **keywords)


def _expanded_call(module: Module, *arguments: object, **keywords: object) -> object:
    experts = _innermost(module)
    stand_ins = {name: getattr(experts, name) for name in packed_stacks(experts)}
    try:
        for name, stack in packed_stacks(experts).items():
            setattr(experts, name, Parameter(stack.expanded(), requires_grad=False))
        vars(experts)["is_expanded"] = True
        return type(module).forward(module, *arguments, **keywords)
    finally:
        vars(experts)["is_expanded"] = False
        for name, stand_in in stand_ins.items():
            setattr(experts, name, stand_in)
