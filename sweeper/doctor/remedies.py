"""The command that mends each fault."""

import re
import shlex
import shutil
import subprocess
import sys

# The CUDA versions that the supported releases of torch are built for, newest first.
_TORCH_BUILDS = ((13, 0), (12, 6))
_PIP = shlex.join([sys.executable, "-m", "pip", "install"])


def driver_cuda() -> str | None:
    """The newest CUDA that the installed driver can run."""
    if not shutil.which("nvidia-smi"):
        return None
    banner = subprocess.run(["nvidia-smi"], capture_output=True, text=True).stdout
    found = re.search(r"CUDA (?:UMD )?Version: *(\d+\.\d+)", banner)
    return found[1] if found else None


def remedy(check: str, fault: str) -> str:
    if check in ("gpu", "bf16", "flash_attention"):
        return _matching_torch(old_card="no kernel image" in fault)
    if check == "c_compiler" or "C compiler" in fault or "Python.h" in fault:
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        return (
            f"sudo apt install gcc python{version}-dev (or your system's packages for them). "
            "Until then, kernels auto uses PyTorch."
        )
    return {
        "torch": f"{_PIP} --force-reinstall torch",
        "triton": f"{_PIP} --force-reinstall torch, which brings the Triton that it was built "
        "with. Until then, kernels auto uses PyTorch.",
        "bitsandbytes": f"{_PIP} --upgrade --force-reinstall --no-deps bitsandbytes",
        "trainer": f"{_PIP} --upgrade transformers peft accelerate",
        "tracking": f"{_PIP} --upgrade mlflow optuna",
    }[check]


def _matching_torch(old_card: bool) -> str:
    offered = tuple(map(int, (driver_cuda() or "0.0").split(".")))
    # A driver runs any build of its own major version. CUDA 13 dropped cards before Turing.
    builds = [it for it in _TORCH_BUILDS if it[0] <= offered[0] and not (old_card and it[0] > 12)]
    if not builds:
        return (
            "Install a current NVIDIA driver (on Ubuntu: sudo ubuntu-drivers install), and reboot."
        )
    index = "https://download.pytorch.org/whl/cu{}{}".format(*builds[0])
    return f"{_PIP} --force-reinstall torch --index-url {index}"
