"""The fast parts that a GPU must prove before a study relies on them."""

from enum import StrEnum


class Part(StrEnum):
    """In the order of their proof. Each is proved with the earlier ones that passed."""

    EXPANDABLE_SEGMENTS = "expandable segments"
    BF16 = "bf16"
    WIDENING_PRODUCTS = "fp32 products of 16-bit matrices"
    FLASH_ATTENTION = "flash attention"
    EFFICIENT_ATTENTION = "memory-efficient attention"
    CUDNN_ATTENTION = "cuDNN attention"
    FUSED_LAYERS = "fused layers"
    NF4 = "NF4"
    TRITON = "Triton kernels"
    SHARED_PREFIXES = "shared prefixes"
