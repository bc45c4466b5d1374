"""Each private part of another library is still there, and still does what is assumed of it."""

import inspect

import pytest
import torch
from peft.tuners.lora import dora
from transformers import AutoModelForCausalLM, masking_utils

from sweeper.core import internals


def test_torchs_private_parts():
    whole = torch.zeros(2, 3)
    assert internals.viewed_tensor(whole[0]) is whole
    internals.copy_each_([whole], [torch.ones(2, 3)])
    assert whole.all()
    assert internals.returns_something(torch.ops.aten.add_.Tensor)
    assert not internals.returns_something(torch.ops.aten._foreach_add_.List)
    assert internals.READ_SCALAR(torch.tensor(3)) == 3
    assert internals.cpu_has_bf16() in (True, False)
    with pytest.raises((ValueError, RuntimeError), match="True"):
        internals.set_allocator_settings("expandable_segments:maybe")
    assert "cum_seq_q" in str(internals.FLASH_ATTENTION.default._schema)
    assert "cu_seqlens_q" in str(internals.EFFICIENT_ATTENTION.default._schema)


def test_transformers_private_parts(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model()).train()
    assert internals.has_sdpa(model) and internals.takes_any_attention(model)
    wrapped = []
    internals.set_checkpointing(model, lambda layer, *inputs: wrapped.append(1) or layer(*inputs))
    internals.set_attention(model, "eager")
    output = model(torch.ones(1, 3, dtype=torch.long), output_attentions=True, use_cache=False)
    assert len(wrapped) == len(output.attentions) == 2


def test_what_is_replaced_for_fake_tensors_is_still_called_and_is_put_back():
    for module, name in ((masking_utils, "is_tracing"), (dora, "dequantize_module_weight")):
        assert f"{name}(" in inspect.getsource(module)
        original = getattr(module, name)
        with internals.real_paths_for_fake_tensors():
            assert getattr(module, name) is not original
        assert getattr(module, name) is original
