"""The private parts of torch, transformers and peft that sweeper uses, for want of public ones.

ruff keeps them out of every other module, and tests/test_internals.py fails when one moves.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from traceback import walk_tb
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

if TYPE_CHECKING:
    from torch._ops import OpOverload
    from transformers import PreTrainedModel

__all__ = ["DataDependentOutputException", "FakeTensor", "FakeTensorMode", "TorchDispatchMode"]

Operator: TypeAlias = "OpOverload"
# The public attention functions take no rows of different lengths laid end to end.
FLASH_ATTENTION = torch.ops.aten._flash_attention_forward
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
EFFICIENT_ATTENTION = torch.ops.aten._efficient_attention_forward
EFFICIENT_ATTENTION_BACKWARD = torch.ops.aten._efficient_attention_backward.default
READ_SCALAR = torch.ops.aten._local_scalar_dense.default  # what `Tensor.item` calls
GROUPED_PRODUCT = torch.ops.aten._grouped_mm.default  # of each expert with its own tokens
# A build of torch without oneDNN lacks it.
ONEDNN_PRODUCT_AND_SUM = getattr(
    getattr(torch.ops.mkldnn, "_linear_pointwise", None), "binary", None
)
copy_each_ = torch._foreach_copy_


def is_mutating(operator: Operator) -> bool:
    return operator._schema.is_mutable


def fake_tensor(
    like: FakeTensor, layout: tuple[Any, ...], storage: torch.UntypedStorage | None
) -> Tensor:
    """A new one of that shape, strides, offset and type. It passes through no dispatch mode."""
    shape, strides, offset, dtype = layout
    with torch._C._DisableTorchDispatch():
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if storage is not None:
            meta.set_(storage, offset, shape, strides)
    return FakeTensor(like.fake_mode, meta, like.fake_device)


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def set_allocator_settings(settings: str) -> None:
    """As PYTORCH_ALLOC_CONF does, in a process that has already imported torch."""
    torch._C._accelerator_setAllocatorSettings(settings)


def viewed_tensor(view: Tensor) -> Tensor | None:
    return view._base


def returns_something(operator: Operator) -> bool:
    return bool(operator._schema.returns)


def has_sdpa(model: "PreTrainedModel") -> bool:
    return bool(model._supports_sdpa)


def kept_in_fp32(model: "PreTrainedModel", dtype: torch.dtype) -> list[str]:
    """Parts of the names of the weights that overflow, or round badly, in that type."""
    in_fp16 = model._keep_in_fp32_modules if dtype == torch.float16 else None
    return [*(model._keep_in_fp32_modules_strict or ()), *(in_fp16 or ())]


def takes_any_attention(model: "PreTrainedModel") -> bool:
    return bool(model._can_set_attn_implementation())


def set_attention(model: "PreTrainedModel", name: str) -> None:
    """The public setter leaves a model with its own attention code unchanged, and only warns."""
    model.config._attn_implementation = name


def set_checkpointing(model: "PreTrainedModel", wrap: Callable[..., object]) -> None:
    """The public switch takes no function of ours, and its name differs between versions."""
    model._set_gradient_checkpointing(True, wrap)


def passes_keywords_to_attention(model: "PreTrainedModel") -> bool:
    return bool(model._supports_attention_backend) and takes_any_attention(model)


def without_allocator_warmup() -> AbstractContextManager[None]:
    """transformers first reserves room for every weight that it will not quantize itself."""
    return _replaced("transformers.modeling_utils", "caching_allocator_warmup", lambda *_: None)


def conversion_errors(error: BaseException) -> Iterator[str]:
    """transformers swallows errors while it quantizes, and then raises one that names none."""
    for frame, _ in walk_tb(error.__traceback__):
        yield from getattr(frame.f_locals.get("loading_info"), "conversion_errors", {}).values()


@contextmanager
def real_paths_for_fake_tensors() -> Iterator[None]:
    """Two libraries would otherwise do on fake tensors what they never do in a real step.

    transformers would build attention masks, and peft's DoRA would try to dequantize a stand-in.
    """

    def expanded(module: Any) -> Tensor:
        if not type(module).__module__.startswith("bitsandbytes"):
            return module.weight
        dtype = getattr(module, "compute_dtype", torch.float32)
        return torch.empty(module.out_features, module.in_features, dtype=dtype)

    with (
        _replaced("transformers.masking_utils", "is_tracing", lambda *_: False),
        _replaced("peft.tuners.lora.dora", "dequantize_module_weight", expanded),
    ):
        yield


@contextmanager
def _replaced(module_name: str, name: str, value: object) -> Iterator[None]:
    module = import_module(module_name)
    original = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)
