"""The command that mends each fault."""

import sys

from sweeper.devices.cuda import installation
from sweeper.devices.cuda.installation import PIP
from sweeper.serving.tools import SET_UP


def remedy(check: str, fault: str) -> str:
    if check in ("gpu", "bf16", "flash_attention"):
        return installation.remedy()
    if check == "c_compiler" or "C compiler" in fault or "Python.h" in fault:
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        return (
            f"sudo apt install gcc python{version}-dev (or your system's packages for them). "
            "Until then, kernels auto uses PyTorch."
        )
    return {
        "torch": installation.reinstall_torch(),
        "triton": f"{installation.reinstall_torch()}, which brings the Triton that it was built "
        "with. Until then, kernels auto uses PyTorch.",
        "fast_parts": "Studies run without those parts. Update the driver and torch, and run "
        "sweeper doctor again.",
        "bitsandbytes": f"{PIP} --upgrade --force-reinstall --no-deps bitsandbytes",
        "trainer": f"{PIP} --upgrade transformers peft accelerate",
        "tracking": f"{PIP} --upgrade mlflow optuna",
        "llama_cpp": f"Remove the part that fails, and run {SET_UP}.",
    }[check]
