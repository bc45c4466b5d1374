from dataclasses import replace

import pytest

from sweeper.core.errors import InputError
from sweeper.core.models import ModelFacts, ModelSource
from sweeper.devices.cpu.description import Cpu
from sweeper.devices.cuda.description import CudaGpu
from sweeper.devices.parts import Part
from sweeper.models.examining import examine
from sweeper.spec.load import spec_from_dict
from sweeper.spec.rules import Rules

CPU = Cpu("cpu", 1, 1)
V100 = CudaGpu.of("V100", 1, 7.0)
A100 = CudaGpu.of("A100", 1, 8.0)
LLAMA = ModelFacts(
    ModelSource("m", "m"), "llama", True, False, True, True, None, 9, True, ("a.q_proj",)
)


def resolve(device, facts=LLAMA, **knobs):
    return Rules(device, {"m": facts}).resolve({"model": "m"} | knobs)


def review(device, facts=LLAMA, **space):
    spec = spec_from_dict({"model": "m", "space": space}, needs_data=False)
    return Rules(device, {"m": facts}).review(spec.domains)


@pytest.mark.parametrize(
    ("device", "method", "expected"),
    [
        (CPU, "lora", ("fp32", "torch", "sdpa")),
        (V100, "lora", ("fp16", "triton", "sdpa")),
        (V100, "full", ("fp16-mixed", "triton", "sdpa")),
        (A100, "full", ("bf16", "triton", "flash")),
        (A100.without({Part.TRITON: "no compiler"}), "lora", ("bf16", "torch", "flash")),
    ],
)
def test_auto_is_the_fastest_that_the_device_does(device, method, expected):
    config = resolve(device, method=method)
    assert (config.precision, config.kernels, config.attention) == expected


def test_auto_is_never_fp16_for_a_model_that_overflows_it(tiny_model):
    gemma = examine(ModelSource("m", str(tiny_model("gemma3_text"))))
    assert [resolve(it, gemma).precision for it in (V100, A100)] == ["fp32", "bf16"]
    assert "precision auto is fp32" in review(V100, gemma)[0]
    assert "known to overflow" in review(V100, gemma, precision="fp16")[0]


def test_points_that_would_run_alike_are_one_configuration():
    assert resolve(CPU, method="full", lora_rank=8) == resolve(CPU, method="full", lora_rank=64)
    assert resolve(CPU, lora_alpha="2r") == resolve(CPU, lora_alpha=32, kernels="torch")
    assert resolve(CPU, method="full", quantization="nf4") is None


def test_what_the_device_cannot_run_is_named_beforehand():
    (note,) = review(V100, precision=["bf16", "fp16"])
    assert "Never tried: precision bf16 needs an Ampere" in note
    assert resolve(V100, precision="bf16") is None
    with pytest.raises(InputError, match="offload needs a GPU"):
        review(CPU, checkpointing="offload")


def test_another_architecture_gets_the_flat_row_only_if_its_structure_allows():
    for flat, kernels in [(True, "triton"), (False, "triton"), (True, "none")]:
        config = resolve(A100, replace(LLAMA, fused=False, flat=flat), kernels=kernels)
        is_flat = flat and kernels != "none"
        assert (config.kernels, config.padding_free, config.share_prefix) == (
            kernels,
            *[is_flat] * 2,
        )
        assert config.attention == ("flash" if is_flat else "sdpa")


def test_experts_get_plain_lora_only(tiny_model):
    facts = examine(ModelSource("m", str(tiny_model("mixtral"))))
    for knobs in ({"method": "dora"}, {"lora_init": "pissa"}, {"lora_dropout": 0.1}):
        assert resolve(CPU, facts, **knobs) is None
        assert resolve(CPU, facts, lora_targets="attention", **knobs)
    assert resolve(CPU, facts)


def test_a_misspelt_target_is_refused():
    with pytest.raises(InputError, match=r"no layer qproj\. Did you mean q_proj"):
        review(CPU, lora_targets="qproj")


@pytest.mark.parametrize(
    ("part", "knob", "value"),
    [
        (Part.BF16, "precision", "fp16"),
        (Part.FLASH_ATTENTION, "attention", "sdpa"),
        (Part.FUSED_LAYERS, "kernels", "none"),
        (Part.SHARED_PREFIXES, "share_prefix", False),
    ],
)
def test_auto_avoids_a_part_that_failed_its_proof(part, knob, value):
    sound, faulty = (Rules(card, {"m": LLAMA}) for card in (A100, A100.without({part: "wrong"})))
    assert getattr(sound.resolve({"model": "m"}), knob) != value
    assert getattr(faulty.resolve({"model": "m"}), knob) == value


def test_nf4_is_never_tried_where_it_failed_its_proof():
    rules = Rules(A100.without({Part.NF4: "wrong"}), {"m": LLAMA})
    assert rules.resolve({"model": "m", "quantization": "nf4"}) is None
    assert rules.resolve({"model": "m"})
