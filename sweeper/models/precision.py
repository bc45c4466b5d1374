"""What each value of the `precision` knob means."""

import torch

# torch starts at 65,536 and halves it on each overflow, which would skip a short trial's steps.
INITIAL_LOSS_SCALE = 1024.0
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compute_dtype(precision: str) -> torch.dtype:
    return _DTYPES[precision.removesuffix("-mixed")]


def weight_dtype(precision: str) -> torch.dtype:
    return torch.float32 if precision.endswith("-mixed") else _DTYPES[precision]
