"""Machines that people have: a card, a driver and a build of torch. And the way into one."""

import os
from dataclasses import astuple, dataclass
from pathlib import Path
from types import SimpleNamespace

_ROOT = Path(__file__).parents[2]
# By CUDA version, as `torch.cuda.get_arch_list` gives them.
BUILDS = {
    None: "",
    "12.6": "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
    "rocm": "gfx90a gfx942 gfx1030 gfx1100",
    "13.0": "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120",
}
# Capability and GiB.
CARDS = {
    "GTX 1060": (6.1, 6),
    "V100": (7.0, 32),
    "T4": (7.5, 15),
    "A100": (8.0, 80),
    "RTX 3060": (8.6, 6),
    "RTX 4090": (8.9, 24),
    "H100": (9.0, 80),
    "RTX 5090": (12.0, 32),
    "Tesla K80": (3.7, 12),
    "Radeon RX 6800": (10.3, 16),
}


@dataclass(frozen=True)
class Machine:
    card: str
    driver: str | None = "13.0"  # the newest CUDA that it offers; None if it does not answer
    build: str | None = "13.0"
    quirks: tuple[str, ...] = ()  # `card.py` says what each one does

    @property
    def capability(self):
        return CARDS[self.card][0]

    @property
    def generation(self):
        """The NVIDIA card whose kernels it has. RDNA 2 has no bf16 and no flash attention."""
        return 7.5 if self.card == "Radeon RX 6800" else self.capability

    @property
    def version(self):
        """What `torch.version` says."""
        if self.build == "rocm":
            return SimpleNamespace(cuda=None, hip="7.2")
        return SimpleNamespace(cuda=self.build, hip=None)

    @property
    def torch_sees_it(self):
        if self.build == "rocm":
            return True
        return bool(self.driver and self.build) and float(self.driver) >= int(self.build[:2])

    def write_nvidia_smi(self, folder):
        script = f"""case "$2" in
            *name) echo '{self.card}';;
            *compute_cap) echo {self.capability};;
            *driver_version) echo 580.65;;
            *) echo '| NVIDIA-SMI 580.65   Driver Version: 580.65   CUDA Version: {self.driver} |';;
        esac"""
        broken = "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18"
        folder.mkdir(exist_ok=True)
        if self.build == "rocm":
            return
        (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script if self.driver else broken}\n")
        (folder / "nvidia-smi").chmod(0o755)

    def environment(self, folder):
        """Python processes that start with these variables run on this machine."""
        self.write_nvidia_smi(folder / "bin")
        paths = [Path(__file__).with_name("site"), _ROOT, os.environ.get("PYTHONPATH", _ROOT)]
        return {
            "SIMULATED_MACHINE": repr(astuple(self)),
            "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "CUDA_VISIBLE_DEVICES": "7",  # which hides any real card, short of eight
            "TRITON_INTERPRET": "1",
        }
