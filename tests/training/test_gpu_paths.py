"""What only a GPU does. These run on a real card, and through the simulated ones."""

import gc
import os
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from sweeper.core.knobs import TrialConfig
from sweeper.core.models import ModelSource
from sweeper.core.outcomes import OutOfMemory
from sweeper.data.example import Example
from sweeper.devices.opening import backend_of
from sweeper.devices.parts import Part
from sweeper.measure.prediction.predictor import Predictor
from sweeper.measure.probe import probe
from sweeper.models import attention
from sweeper.models.attention import Attention, AttentionRule, join
from sweeper.models.batch import Batch
from sweeper.models.loading import load_base
from sweeper.training.memory import PeakMeter
from tests import families, tiny
from tests.jobs import Bench, needs
from tests.training.test_against_stock import gradient_error, our_trainer
from tests.training.test_any_model import save_quantized

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("lengths", "longest", "width", "window"),
    [
        ((1024, 1024), 1024, 16, None),  # for cuDNN, which every card with flash attention can run
        ((1100, 1024), 1024, 16, None),  # Held-out rows may be longer than any that is trained on.
        ((7, 30, 1), 64, 20, None),
        ((7, 30, 1), 64, 20, 6),
        ((30, 30), 64, 16, 6),
        ((9, 5), 64, 264, None),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["flash", "sdpa"])
def test_attention_equals_the_plain_formula(device, kind, lengths, longest, width, window):
    needs(device, attention=kind)
    backend = backend_of(device)
    device = replace(device, capability=9.0) if kind == "flash" else device
    rows = [Example(np.zeros(n, np.int32), np.arange(n) > 0) for n in lengths]
    batch = Batch.of(rows, False, longest).to(torch.device(backend.torch_device), backend)
    torch.manual_seed(0)
    inputs = [
        torch.randn(sum(lengths), heads, width, device=backend.torch_device).half()
        for heads in (2, 1, 1, 2)
    ]

    rule = AttentionRule(width**-0.5, window)

    def attend(kind, dtype):
        *leaves, grad = (it.to(dtype, copy=True).requires_grad_() for it in inputs)
        out = join(Attention(batch, TrialConfig("m", attention=kind), device)(*leaves, rule))
        return out, *torch.autograd.grad(out, leaves, grad)

    for ours, plain in zip(
        attend(kind, torch.float16), attend("eager", torch.float32), strict=True
    ):
        assert (ours - plain).norm() < 0.003 * plain.norm()


@pytest.mark.parametrize("share_prefix", [True, False])
def test_on_hopper_the_probe_takes_the_attention_kernels_of_real_steps_and_covers_their_peak(
    tiny_model, device, monkeypatch, share_prefix
):
    needs(device, attention="flash")
    kernels = set()

    def dense(q, k, v, mask, *, call=F.scaled_dot_product_attention, **rule):
        kernels.add("cuDNN" if mask is None else "cuDNN with a mask")
        return call(q, k, v, mask, **rule)

    def variable_length(*inputs, call=attention.FLASH_ATTENTION, **rule):
        kernels.add("flash")
        return call(*inputs, **rule)

    knobs = dict(precision="fp16", kernels="torch", batch_size=2, share_prefix=share_prefix)
    hopper = replace(device, capability=9.0)
    trainer = families.trainer_for(tiny_model(), hopper, **knobs)
    monkeypatch.setattr(attention, "_CUDNN_FROM_LENGTH", 16)  # Its longest row has 24 tokens.
    monkeypatch.setattr(attention, "FLASH_ATTENTION", variable_length)
    monkeypatch.setattr(F, "scaled_dot_product_attention", dense)
    first, second = np.random.default_rng(0).integers(2, 200, (2, 24), np.int32)
    alike = np.concatenate([first[:8], second[8:]])
    steps = [
        [Example(row, np.arange(len(row)) > 0) for row in (first, other)]
        for other in (second, second[:-1], alike)
    ]

    with (promised := PeakMeter(trainer)).measuring():
        probe(trainer, steps[0], [])
    probed = kernels.copy()
    kernels.clear()
    with (measured := PeakMeter(trainer)).measuring():
        for examples in steps:
            trainer.step(examples, 0.0)
    assert probed == kernels == {"cuDNN", "flash"}
    assert measured.peak_bytes <= promised.peak_bytes


def test_the_general_path_follows_the_stock_model(tiny_model, device):
    assert max(gradient_error(tiny_model("granite"), device, precision="fp16")) < 0.01


@pytest.mark.parametrize("kernels", ["torch", "none"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_grouped_heads_take_memory_in_proportion_to_length(tiny_model, device, precision, kernels):
    folder, knobs = tiny_model("granite"), dict(precision=precision, kernels=kernels)
    assert max(gradient_error(folder, device, **knobs)) < 0.01
    trainer, peaks = our_trainer(folder, device, **knobs), []
    for length in (300, 300, 1200):
        (batch,) = trainer.micro_batches(
            [Example(np.ones(length, np.int32), np.arange(length) > 0)]
        )
        held = trainer.backend.held_bytes()
        with trainer.backend.meter([], float("inf")) as meter:
            trainer.accumulate(batch, 1)
        peaks.append(meter.peak_bytes - held)
    assert peaks[2] < 4.2 * peaks[1]


@pytest.mark.parametrize("kernels", ["torch", "none"])
def test_offloading_pins_one_buffer_a_layer_and_frees_it(tiny_model, device, kernels, monkeypatch):
    backend, buffers = backend_of(device), []

    def watched(size, dtype, allocate=backend.host_buffer):
        buffers.append(weakref.ref(buffer := allocate(size, dtype)))
        return buffer

    monkeypatch.setattr(backend, "host_buffer", watched)
    trainer = our_trainer(tiny_model(), device, kernels=kernels, checkpointing="offload")
    for longest in (200, 60, 20, 9):
        trainer.step(tiny.examples(4, longest=longest), 1e-3)
    assert len(buffers) == 2
    del trainer
    gc.collect()
    assert [buffer() for buffer in buffers] == [None, None]


@pytest.mark.parametrize("kernels", ["torch", "none"])
def test_dropout_is_replayed_under_checkpointing(tiny_model, device, kernels):
    grads = []
    for checkpointing in (False, True):
        knobs = dict(kernels=kernels, lora_dropout=0.3, checkpointing=checkpointing)
        trainer = our_trainer(tiny_model(), device, **knobs)
        trainer.accumulate(trainer.micro_batches(tiny.examples(2))[0], 1)
        grads.append([it.grad for it in trainer.parameters])
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("quantization", ["none", "nf4", "int8"])
def test_running_out_while_loading_is_an_oom(device, tiny_model, tmp_path, quantization):
    bench = Bench(device, tiny_model(hidden_size=512, intermediate_size=8192), tmp_path)
    outcome = bench.run(quantization=quantization, limit=12 * 2**20)
    assert isinstance(outcome, OutOfMemory)
    assert (outcome.phase, outcome.external) == ("load", False)
    assert "allocated" in outcome.detail


@pytest.fixture
def experts_in_4_bits(family, tmp_path):
    """A 4-bit checkpoint, and the bytes of its experts, which bitsandbytes stores unpacked."""
    original = family("qwen3_moe", num_hidden_layers=8, moe_intermediate_size=2048)
    folder = save_quantized(original, tmp_path / "model", load_in_4bit=True)
    weights = load_file(folder / "model.safetensors")
    size = sum(weight.nbytes for name, weight in weights.items() if "experts" in name)
    return ModelSource("tiny", str(folder)), size


def test_a_4_bit_checkpoint_never_holds_all_its_experts_unpacked(device, experts_in_4_bits):
    source, unpacked_bytes = experts_in_4_bits
    backend = backend_of(device)
    environment = dict(os.environ)
    held = backend.held_bytes()
    with backend.meter([], float("inf")) as meter:
        load_base(source, "nf4", torch.bfloat16, backend.torch_device)
    # Packed, they take a quarter of that. The rest is for the one layer that is being packed.
    assert meter.peak_bytes - held < 0.6 * unpacked_bytes
    assert dict(os.environ) == environment


def test_soft_capped_attention_follows_the_stock_model(tiny_model, device):
    errors = gradient_error(tiny_model("gemma2"), device, precision="fp16", kernels="torch")
    assert max(errors) < 0.01


@pytest.mark.parametrize(
    "knobs", [dict(quantization="int8"), dict(quantization="nf4", lora_dropout=0.1)], ids=str
)
def test_the_stock_path_is_traced_to_the_end(device, tiny_model, tmp_path, knobs):
    job = Bench(device, tiny_model(), tmp_path).job(precision="auto", kernels="none", **knobs)
    found = Predictor().predict(job.source, job.config, device, job.sample.longest, [])
    assert not found.lower_bound


def test_where_triton_fails_auto_takes_pytorch_and_says_why(device, tiny_model, tmp_path):
    faulty = device.without({Part.TRITON: "Failed to find C compiler."})
    bench = Bench(faulty, tiny_model(), tmp_path)
    assert bench.job().config.kernels == "torch"
    assert "Failed to find C compiler" in bench.rules.review(bench.spec.domains)[0]


def test_a_host_that_cannot_pin_more_is_out_of_memory(device, monkeypatch):
    refusing = SimpleNamespace(cudaHostRegister=lambda *_: 2)
    monkeypatch.setattr("sweeper.devices.cuda.backend.cuda.cudart", lambda: refusing)
    with pytest.raises(MemoryError, match="cannot pin"):
        backend_of(device).host_buffer(2**20, torch.float16)
