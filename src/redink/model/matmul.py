"""The matrix product, on the fastest library that the device has."""

import os
import platform

import torch
from torch import Tensor
from torch.nn import functional

from redink.model import kernels

Weight = Tensor | kernels.Packed

# oneDNN keeps the code that it generates for each shape, and nearly every pass has a new number of rows. Its
# default of 1,024 shapes grows to hundreds of megabytes. It reads these settings at its first product.
for _setting in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_setting, "64")

_X86 = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
_ONEDNN_DTYPES = (
    (torch.float32, torch.bfloat16)
    if _X86 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    else (torch.float32,)
    if _X86
    else ()
)
_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"


def _is_transposed(weight: Tensor) -> bool:
    # As in a backward pass. Without AVX-512, MKL reads such a matrix up to 1.7 times as fast as oneDNN.
    return not weight.is_mkldnn and not weight.is_contiguous()


def _on_onednn(tensor: Tensor) -> bool:
    # PyTorch sends float32 products to MKL, which is much slower on few rows and on AMD processors.
    return tensor.is_cpu and tensor.dtype in _ONEDNN_DTYPES


def prepack(weight: Tensor) -> Weight:
    """`weight` in the layout that `linear` reads fastest. It may be a copy, and is good for nothing else."""
    if kernels.can_pack(weight):
        return kernels.pack(weight)
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 32) if _on_onednn(weight) else weight


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None, add: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias + add` for a matrix `x`, with no gradient.

    `add` joins before the one rounding, and may be overwritten.
    """
    if isinstance(weight, kernels.Packed) or kernels.serve(x, weight):
        y = kernels.product(x, weight, add)
        return (y if bias is None else y.add_(bias)).to(x.dtype)
    if not _on_onednn(x) or (_AVX2 and x.dtype == torch.float32 and _is_transposed(weight)):
        if add is None:
            return functional.linear(x, weight, bias)
        return torch.addmm(add if bias is None else add + bias, x, weight.T)
    if add is None:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(x, add, weight, bias, "add")


def summed_outer(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`, for a `left` of few columns."""
    return kernels.product(left.T, right.T) if kernels.serve(left, right) else left.T @ right
