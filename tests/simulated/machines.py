"""Machines that people have: a card, a driver and a build of torch. And the way into one."""

import os
from dataclasses import dataclass
from pathlib import Path

_ROOT = Path(__file__).parents[2]
# By CUDA version, as `torch.cuda.get_arch_list` gives them.
BUILDS = {
    None: "",
    "12.6": "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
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
}


@dataclass(frozen=True)
class Machine:
    card: str
    driver: str | None = "13.0"  # the newest CUDA that it offers; None if it does not answer
    build: str | None = "13.0"

    @property
    def capability(self):
        return CARDS[self.card][0]

    @property
    def torch_sees_it(self):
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
        (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script if self.driver else broken}\n")
        (folder / "nvidia-smi").chmod(0o755)

    def environment(self, folder):
        """Python processes that start with these variables run on this machine."""
        self.write_nvidia_smi(folder / "bin")
        paths = [Path(__file__).with_name("site"), _ROOT, os.environ.get("PYTHONPATH", _ROOT)]
        return {
            "SIMULATED_MACHINE": repr((self.card, self.driver, self.build)),
            "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "CUDA_VISIBLE_DEVICES": "7",  # which hides any real card, short of eight
            "TRITON_INTERPRET": "1",
            "HF_DEACTIVATE_ASYNC_LOAD": "1",  # The simulated allocator sees one thread.
        }
