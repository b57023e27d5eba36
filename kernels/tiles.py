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


@triton.jit
def multiply(
    x,  # [BLOCK_M] pointers to rows of K activations
    x_scales,  # [BLOCK_M] pointers to their FP8 scales, or None
    w,  # pointer to BLOCK_N rows of K weights, within one block of scales
    w_scales,  # pointer to that block's row of scales, or None
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TWIN: tl.constexpr = 0,  # if set, also multiplies the weights this many rows further on
):
    """Two [BLOCK_M, BLOCK_N] fp32 products. The second is zero unless `TWIN` is set."""
    # The tensor core's first operand has 64 rows, so weights take that side when tokens are few.
    SWAP: tl.constexpr = x.shape[0] < 64
    depth = tl.arange(0, BLOCK_K)
    x = x[:, None] + depth
    w = w + tl.arange(0, BLOCK_N)[:, None] * K + depth
    if SWAP:
        first = tl.zeros((BLOCK_N, x.shape[0]), tl.float32)
    else:
        first = tl.zeros((x.shape[0], BLOCK_N), tl.float32)
    second = first
    if w_scales is not None:
        x_scale, w_scale = tl.load(x_scales), tl.load(w_scales)
        twin_scale = tl.load(w_scales + TWIN // GROUP * (K // GROUP))
    for step in range(K // BLOCK_K):
        tile = tl.load(x + step * BLOCK_K)
        if w_scales is None:
            first = _accumulate(first, tile, w + step * BLOCK_K, None, SWAP)
            if TWIN:
                second = _accumulate(second, tile, w + TWIN * K + step * BLOCK_K, None, SWAP)
        else:
            scale, second_scale = x_scale * w_scale, x_scale * twin_scale
            # Triton prefetches only the operands of a dot, so these are fetched a step early.
            ahead = tl.minimum(step + 1, K // GROUP - 1)
            x_scale, w_scale = tl.load(x_scales + ahead), tl.load(w_scales + ahead)
            first = _accumulate(first, tile, w + step * BLOCK_K, scale, SWAP)
            if TWIN:
                twin_scale = tl.load(w_scales + TWIN // GROUP * (K // GROUP) + ahead)
                twin = w + TWIN * K + step * BLOCK_K
                second = _accumulate(second, tile, twin, second_scale, SWAP)
    if SWAP:
        first, second = tl.trans(first), tl.trans(second)
    return first, second


@triton.jit
def _accumulate(total, x, w, row_scales, SWAP: tl.constexpr):
    if SWAP:
        left, right = tl.load(w), tl.trans(x)
    else:
        left, right = x, tl.trans(tl.load(w))
    if row_scales is None:
        total = tl.dot(left, right, total)
    else:
        total += tl.dot(left, right) * tl.expand_dims(row_scales, 0 if SWAP else 1)
    return total
