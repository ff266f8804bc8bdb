"""Quicker matrix products than MKL's. They are never used for norms.

oneDNN takes down to half the time on AMD's processors with AVX-512. With AVX2 alone it gains
nothing, and is slow on transposed weights. Our own product leaves out rows of padding.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

_MUCH_WORK = 2**20  # multiplications
_VECTORS = torch.backends.cpu.get_cpu_capability()
SKIPS = _VECTORS.startswith("AVX")  # our product is tuned for no other processor
_WIDE = "512" in _VECTORS
_TUNED = torch.backends.mkldnn.is_available() and _WIDE


def gains(rows: Tensor, weight: Tensor) -> bool:
    """Whether `quick_linear` differs from `linear`. It follows from shapes and types alone."""
    return _TUNED and _is_large(rows, weight)


def _is_large(rows: Tensor, weight: Tensor) -> bool:
    return (
        rows.numel() * len(weight) >= _MUCH_WORK
        and rows.is_cpu
        and rows.dtype == weight.dtype == torch.float32
        and rows.layout == weight.layout == torch.strided
        and not torch.is_autocast_enabled("cpu")
    )


def quick_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`, where no gradient is wanted."""
    if not gains(rows, weight):
        return functional.linear(rows, weight, bias)
    bias = None if bias is None else bias.contiguous()
    found: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
    return found


def can_skip(rows: Tensor, weight: Tensor) -> bool:
    """Whether `linear_of` takes them. It follows from shapes and types alone."""
    return (
        SKIPS
        and not (weight.shape[0] % 16 or weight.shape[1] % 16)
        and _is_large(rows, weight)
        and (weight.is_contiguous() or weight.T.is_contiguous())
    )


def linear_of(
    wanted: NDArray[np.bool_], rows: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`quick_linear` in the `wanted` rows, and zeros in the others."""
    from fedpriv.updates.kernels import chosen_rows

    out, turned = rows.new_empty(len(rows), len(weight)), not weight.is_contiguous()
    bias = out.new_zeros(len(weight)) if bias is None else bias
    parts = rows, weight.T if turned else weight, bias
    left, right, shift = (part.detach().contiguous().numpy() for part in parts)
    chosen_rows.multiply(left, wanted, right, turned, shift, _WIDE, out.numpy())
    return out
