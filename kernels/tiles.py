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
    """[n, GROUP] to E4M3 codes of that shape, and [n] scales."""
    groups = groups.to(tl.float32)
    scales = tl.maximum(tl.max(tl.abs(groups), 1), _SMALLEST_RANGE) / _LARGEST
    return (groups / scales[:, None]).to(tl.float8e4nv), scales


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
