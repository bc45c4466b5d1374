"""Each pairing of card, driver and torch either starts, or stops with the command that mends it."""

from types import SimpleNamespace

import pytest

from sweeper.core.errors import InputError
from sweeper.devices.cuda import backend
from sweeper.devices.kinds import planned_gpu, stored_device
from sweeper.devices.opening import choose_backend
from sweeper.devices.parts import Part
from sweeper.doctor.remedies import remedy
from sweeper.models.out_of_memory import explain, out_of_memory_message
from tests.simulated.card import Cuda
from tests.simulated.machines import Machine

INDEX = "--index-url https://download.pytorch.org/whl"
CU126, CU130 = f"'torch<2.15' {INDEX}/cu126", f"torch {INDEX}/cu130"


@pytest.fixture
def enter(monkeypatch, tmp_path):
    def enter(machine):
        machine.write_nvidia_smi(tmp_path)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(backend, "cuda", Cuda(machine))
        monkeypatch.setattr(backend, "version", machine.version)

    return enter


@pytest.mark.parametrize(
    "machine",
    [
        *(Machine(card) for card in ("T4", "A100", "RTX 3060", "RTX 4090", "H100", "RTX 5090")),
        *(Machine(card, "12.2", "12.6") for card in ("GTX 1060", "V100", "RTX 4090")),
        Machine("V100", "13.0", "12.6"),
    ],
    ids=str,
)
def test_a_matching_build_starts_on_the_card(enter, machine):
    enter(machine)
    assert isinstance(choose_backend("auto"), backend.CudaBackend)


@pytest.mark.parametrize(
    ("machine", "cause", "advice"),
    [
        (Machine("A100", "12.2"), "whose driver offers CUDA 12.2", CU126),
        (Machine("V100"), "no kernels for V100", CU126),
        (Machine("GTX 1060"), "no kernels for GTX 1060", CU126),
        (Machine("V100", "12.4"), "whose driver offers CUDA 12.4", CU126),
        (Machine("RTX 5090", "13.0", "12.6"), "no kernels for RTX 5090", CU130),
        (Machine("RTX 5090", "12.8"), "offers CUDA 12.8", f"'torch==2.11.*' {INDEX}/cu128"),
        (Machine("RTX 3060", build=None), "built without CUDA", CU130),
        (Machine("T4", "11.8"), "offers CUDA 11.8", "Install a current NVIDIA driver"),
        (Machine("T4", None), "cannot reach the driver", "Reboot"),
        (Machine("Tesla K80", "11.4"), "offers CUDA 11.4", "no build of torch for Tesla K80"),
    ],
    ids=lambda it: str(it) if isinstance(it, Machine) else "",
)
@pytest.mark.parametrize("wanted", ["auto", "cuda"])
def test_a_card_that_cannot_be_used_stops_with_its_remedy(enter, machine, cause, advice, wanted):
    enter(machine)
    with pytest.raises(InputError) as error:
        choose_backend(wanted)
    assert cause in str(error.value)
    assert advice in str(error.value)
    assert advice in remedy("gpu", cause)
    assert not isinstance(choose_backend("cpu"), backend.CudaBackend)


def test_a_rocm_build_opens_as_a_kind_of_its_own(enter, monkeypatch):
    enter(Machine("Radeon RX 6800", build="rocm"))
    monkeypatch.setattr(backend.cuda, "mem_get_info", lambda: (2**33, 2**34))
    card = choose_backend("auto").open()
    assert (card.type, card.native_bf16, card.versions) == ("rocm", False, {"rocm": "7.2"})
    assert stored_device(card.stored()).type == "rocm"


@pytest.mark.parametrize(
    ("own", "faults", "settings"),
    [
        ("", {}, "expandable_segments:True"),
        ("max_split_size_mb:64", {}, "max_split_size_mb:64"),
        ("", {Part.EXPANDABLE_SEGMENTS: "refused"}, "expandable_segments:False"),
        (
            "expandable_segments: True",
            {Part.EXPANDABLE_SEGMENTS: "no"},
            "expandable_segments: False",
        ),
    ],
)
def test_expandable_segments_are_on_only_where_they_passed(monkeypatch, own, faults, settings):
    given = []
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", own)
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setattr(backend, "set_allocator_settings", given.append)
    backend.CudaBackend().use_proven_parts(planned_gpu(2**30, 8.0).without(faults))
    assert given == [settings]


def test_a_mig_slices_assertion_is_running_out_of_memory(enter):
    enter(Machine("A100"))
    error = RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp"')
    outcome = explain(out_of_memory_message(error), "forward", 2**30, backend.CudaBackend())
    assert outcome.detail.startswith("exhausted") and not outcome.external


def test_with_no_card_or_a_hidden_one_only_auto_takes_the_cpu(enter, monkeypatch, tmp_path):
    enter(Machine("T4", build=None))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    for cause in ("hides every", "there is no"):
        assert not isinstance(choose_backend("auto"), backend.CudaBackend)
        with pytest.raises(InputError, match=cause):
            choose_backend("cuda")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho No devices were found")
    (tmp_path / "nvidia-smi").unlink()
    assert "driver" in remedy("gpu", "")


@pytest.mark.parametrize(
    ("asked", "allocated", "reserved", "cause"),
    [
        ("2.00 GiB", 9, 9, "exhausted: asked for 2.00 GiB"),
        ("512 bytes", 10, 10, "exhausted"),
        ("2048.00 MiB", 6, 9, "fragmented"),
        ("20.00 MiB", 5, 6, "is it shared?"),
    ],
)
def test_exhaustion_is_told_from_fragmentation(monkeypatch, asked, allocated, reserved, cause):
    card = SimpleNamespace(
        memory_allocated=lambda: allocated * 2**30, memory_reserved=lambda: reserved * 2**30
    )
    monkeypatch.setattr(backend, "cuda", card)
    message = f"CUDA out of memory. Tried to allocate {asked}. GPU 0 has a total capacity of"
    outcome = backend.CudaBackend().diagnose(message, "forward", 10 * 2**30)
    assert cause in outcome.detail
    assert f"{allocated}.00 GiB allocated and {reserved}.00 GiB reserved" in outcome.detail
    assert outcome.external == ("shared" in cause)
    assert backend.CudaBackend().diagnose("CUBLAS_STATUS_ALLOC_FAILED", "forward", 1) is None
