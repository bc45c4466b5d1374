"""The Triton operations. `sweeper_kernels.torch_ops` documents what each computes.

A kernel's constants are the model's sizes only. Token counts are never specialised on, so batches
of new lengths compile nothing. Row offsets are 64-bit.
"""

from .cross_entropy import cross_entropy_
from .gated_unit import glu, glu_backward_
from .nf4 import dequantize_nf4
from .norm import rms_norm, rms_norm_backward_
from .optimizer import adamw_, add_update_
from .rope import rope_

__all__ = [
    "adamw_",
    "add_update_",
    "cross_entropy_",
    "dequantize_nf4",
    "glu",
    "glu_backward_",
    "rms_norm",
    "rms_norm_backward_",
    "rope_",
]
