"""How many operations the host launches for each layer of a micro-batch, forward and backward.

It needs no GPU: the GPU's path runs on fake tensors, for a model of two layers and one of three.
An operator or a Triton kernel counts as one launch. Views and allocations count as none.
"""

from typing import Any

from tests.training.launches import per_layer

CASES: dict[str, dict[str, Any]] = {
    "fused": {},
    "fused, checkpointing": dict(checkpointing=True),
    "fused, checkpointing, NF4": dict(checkpointing=True, quantization="nf4"),
    "stock": dict(kernels="none"),
    "stock, checkpointing": dict(kernels="none", checkpointing=True),
}

if __name__ == "__main__":
    for name, settings in CASES.items():
        print(f"{name}: {per_layer(**settings)} launches per layer")
