"""Recognise running out of memory, and say why it happened."""

import re

import torch

from sweeper.trial import OutOfMemory, Phase
from sweeper.units import format_size, parse_size

_SEGMENT_BYTES = 20 * 2**20  # The allocator grows by this much at a time.
# Libraries that allocate for themselves report exhaustion as a plain RuntimeError.
_SIGNS = (
    "out of memory",
    "cublas_status_alloc_failed",
    "cudnn_status_alloc_failed",
    "cusolver_status_alloc_failed",
    "can't allocate memory",
    "cannot allocate memory",
    "not enough memory",
    "bad_alloc",
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return any(sign in str(error).lower() for sign in _SIGNS)


def explain(error: BaseException, phase: Phase, limit_bytes: int) -> OutOfMemory:
    """Call this while the error is being handled, when its traceback still holds the tensors."""
    if asked := re.search(r"CUDA out of memory\. Tried to allocate ([\d.]+ [KMG]iB)", str(error)):
        allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        return diagnose(phase, parse_size(asked[1]), allocated, reserved, limit_bytes)
    return OutOfMemory(phase, str(error).split("\n")[0][:200] or type(error).__name__)


def diagnose(phase: Phase, asked: int, allocated: int, reserved: int, limit: int) -> OutOfMemory:
    sizes = (
        f"asked for {format_size(asked)} with {format_size(allocated)} allocated and "
        f"{format_size(reserved)} reserved of {format_size(limit)}"
    )
    if allocated + asked + _SEGMENT_BYTES > limit:
        return OutOfMemory(phase, f"exhausted: {sizes}")
    if reserved + asked + _SEGMENT_BYTES > limit:
        return OutOfMemory(phase, f"fragmented: {sizes}")
    return OutOfMemory(
        phase, f"the GPU filled up below the limit; is it shared? {sizes}", external=True
    )
