"""Matrix products that add to a tensor, in a wider type or by a faster library."""

import torch
from torch import Tensor


def add_product_(out: Tensor, left: Tensor, right: Tensor, beta: int, widening: bool) -> None:
    """`out = beta * out + left @ right`, of matrices or of batches of them. `beta` is 0 or 1.

    A `widening` device has an operator that gives the fp32 product of 16-bit matrices.
    """
    add = torch.addmm if out.ndim == 2 else torch.baddbmm
    if left.dtype == out.dtype:
        add(out, left, right, beta=beta, out=out)
    elif widening:
        add(out, left, right, out_dtype=out.dtype, beta=beta, out=out)
    elif left.dtype == torch.float16:  # whose own product could overflow
        add(out, left.to(out.dtype), right.to(out.dtype), beta=beta, out=out)
    elif beta:
        out.add_(left @ right)
    else:
        out.copy_(left @ right)


def onednn_product(left: Tensor, right: Tensor, added: Tensor | None = None) -> Tensor:
    """`left @ right + added`, in fp32 on a CPU. torch's `@` goes to MKL, which can be slower."""
    linear = torch.ops.mkldnn._linear_pointwise  # noqa: SLF001
    if not (right.is_contiguous() or right.T.is_contiguous()):
        # For a slice of columns, oneDNN has only its reference kernel, hundreds of times slower.
        right = right.contiguous()
    if added is None:
        return linear(left, right.T, None, "none", [], "")
    return linear.binary(left, added, right.T, None, "add")
