"""Triton pieces that several kernels share."""

import triton
import triton.language as tl

from bringup.kernels.formats import fp8
from bringup.kernels.linear import SMALLEST_RANGE

GROUP = tl.constexpr(fp8.BLOCK)
_LARGEST = tl.constexpr(fp8.LARGEST)
_SMALLEST_RANGE = tl.constexpr(SMALLEST_RANGE)


@triton.jit
def quantize(groups):
    """[..., GROUP] to E4M3 codes of that shape, and [...] scales."""
    groups = groups.to(tl.float32)
    scales = tl.maximum(tl.max(tl.abs(groups), -1), _SMALLEST_RANGE) / _LARGEST
    return (groups / tl.expand_dims(scales, -1)).to(tl.float8e4nv), scales


@triton.jit
def store_rows(Out, Fp8, starts, values, live):
    """Writes [n, width] values at [n, 1] offsets, and their FP8 form if there is room for it."""
    at = starts + tl.arange(0, values.shape[1])[None, :]
    values = values.to(Out.dtype.element_ty)
    tl.store(Out + at, values, live)
    if Fp8 is not None:
        codes, scales = quantize(values.reshape(at.shape[0], at.shape[1] // GROUP, GROUP))
        groups = starts // GROUP + tl.arange(0, values.shape[1] // GROUP)[None, :]
        tl.store(Fp8[0] + at, codes.reshape(at.shape), live)
        tl.store(Fp8[1] + groups, scales, live)


@triton.jit
def sum_terms(Values, Weights, row, columns, TERMS: tl.constexpr, HIDDEN: tl.constexpr):
    """These columns of one row of a `Terms`, in fp32."""
    total = tl.zeros(columns.shape, tl.float32)
    for term in tl.static_range(TERMS):
        at, weight, width = row * TERMS + term, 1.0, HIDDEN
        if Weights is not None:
            weight = tl.load(Weights + at)
            width = tl.where(weight != 0, HIDDEN, 0)
        values = tl.load(Values + at * HIDDEN + columns, columns < width, 0.0)
        total += values.to(tl.float32) * weight
    return total


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def inverse_rms(x, eps):
    """Over the last dimension, which is kept."""
    return tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / x.shape[-1] + eps)


@triton.jit
def ordered(x):
    """Floats as uint32 that sort the same way. Integer reductions take one instruction a warp."""
    bits = (x.to(tl.float32) + 0.0).to(tl.uint32, bitcast=True)  # the sum turns -0 into 0
    return bits ^ tl.where(bits >> 31 == 1, 0xFFFFFFFF, 0x80000000).to(tl.uint32)
