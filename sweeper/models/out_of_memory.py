"""Recognise running out of memory, however a library reports it."""

import torch

from sweeper.core.internals import conversion_errors
from sweeper.core.outcomes import OutOfMemory, Phase
from sweeper.devices.backend import Backend

# Libraries that allocate for themselves report exhaustion as a plain RuntimeError.
_SIGNS = (
    "out of memory",
    "memoryerror",
    "cublas_status_alloc_failed",
    "cudnn_status_alloc_failed",
    "cusolver_status_alloc_failed",
    "can't allocate memory",
    "cannot allocate memory",
    "not enough memory",
    "bad_alloc",
    # On a MIG slice or a Jetson, torch's allocator fails while it gathers its report of one.
    "nvml_success == r internal assert failed",
)


def out_of_memory_message(error: BaseException) -> str | None:
    """The line that says so, if this error, or one that it wraps, is for want of memory."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return str(error).split("\n")[0] or type(error).__name__
    for text in (str(error), *conversion_errors(error)):
        for line in reversed(text.splitlines()):
            if any(sign in line.lower() for sign in _SIGNS):
                return line
    return out_of_memory_message(error.__cause__) if error.__cause__ else None


def explain(message: str, phase: Phase, limit_bytes: int, backend: Backend) -> OutOfMemory:
    """Call this while the error is being handled, when its traceback still holds the tensors."""
    return backend.diagnose(message, phase, limit_bytes) or OutOfMemory(phase, message[:200])
