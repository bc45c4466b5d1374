"""The operations of sweeper's trainer, in Triton and in PyTorch. Internal to sweeper.

`triton_ops` and `torch_ops` export the same functions. Each operation is a forward and a backward
function, not an autograd function, because the trainer chains the backward passes by hand. A name
that ends in an underscore overwrites its arguments.
"""

from importlib import import_module
from types import ModuleType


def load_ops(kernels: str) -> ModuleType:
    """The operations for `triton` or `torch`. Triton is imported only when it is asked for."""
    return import_module(f"{__name__}.{'triton_ops' if kernels == 'triton' else 'torch_ops'}")
