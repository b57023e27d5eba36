"""Block FP8 weights, and activations with a scale for each 128 channels."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from bringup.kernels.formats import Fp8
from bringup.kernels.gemm.layout import dot, first_tile, stacked, tiled, upright, zeros
from bringup.kernels.linear import Rows
from bringup.kernels.tiles import GROUP, quantize

NAME = "fp8"
DEPTH = GROUP
_LEAST_SCALE = tl.constexpr(2.0**-64)  # keeps the ratio of two scales finite


def pack(parts: Sequence[Fp8], dtype: torch.dtype) -> tuple[Tensor, ...]:
    codes = stacked((part.codes.view(torch.uint8) for part in parts), GROUP.value)
    scales = torch.cat([part.scales for part in parts])
    return tiled(codes, DEPTH.value).view(torch.float8_e4m3fn), scales.float()


def empty(rows: int, width: int, like: Tensor) -> tuple[Tensor, ...]:
    codes = like.new_empty(rows, width, dtype=torch.float8_e4m3fn)
    return codes, like.new_empty(rows, width // GROUP.value, dtype=torch.float32)


def empty_rows(rows: int, width: int, like: Tensor, with_fp8: bool) -> Rows:
    with_fp8 &= width % GROUP.value == 0  # or the GEMM pads them, and quantises as it does
    return Rows(like.new_empty(rows, width), empty(rows, width, like) if with_fp8 else None)


def ready(x: Rows) -> tuple[Tensor, ...] | None:
    return x.fp8


@triton.jit
def store(Out, values, rows, group, live, K: tl.constexpr):
    codes, scales = quantize(values)
    at = rows[:, None] * K + group * GROUP + tl.arange(0, GROUP)
    tl.store(Out[0] + at, codes, live[:, None])
    tl.store(Out[1] + rows * (K // GROUP) + group, scales, live)


@triton.jit
def multiply(X, rows, W, first, K: tl.constexpr, BLOCK_N: tl.constexpr, TWIN: tl.constexpr):
    SWAP: tl.constexpr = rows.shape[0] < 64
    IN_PLACE: tl.constexpr = rows.shape[0] >= 128
    STEPS: tl.constexpr = K // DEPTH
    x, x_scales = X[0] + rows[:, None] * K + tl.arange(0, DEPTH), X[1] + rows * STEPS
    w, w_scales = first_tile(W[0], first, STEPS, BLOCK_N, DEPTH), W[1] + first // GROUP * STEPS
    twin_scales, live = w_scales + TWIN // GROUP * STEPS, rows >= 0
    x_next, w_next = tl.load(x_scales, live, 0.0), tl.load(w_scales)
    twin_next = tl.load(twin_scales)
    total = zeros(rows.shape[0], BLOCK_N, SWAP)
    unit = tl.expand_dims(tl.full(rows.shape, 1, tl.float32), 0 if SWAP else 1)
    twin, twin_unit = total, unit
    for step in range(STEPS):
        tile, at = tl.load(x + step * DEPTH, live[:, None], 0.0), w + step * (GROUP * DEPTH)
        x_scale = tl.expand_dims(x_next, 0 if SWAP else 1)
        scale, twin_scale = x_scale * w_next, x_scale * twin_next
        # Triton prefetches only the operands of a dot, so scales are fetched a step early.
        ahead = tl.minimum(step + 1, STEPS - 1)
        x_next, w_next = tl.load(x_scales + ahead, live, 0.0), tl.load(w_scales + ahead)
        total, unit = _add(total, unit, tile, tl.load(at), scale, SWAP, IN_PLACE)
        if TWIN:
            twin_next, twin_tile = tl.load(twin_scales + ahead), tl.load(at + TWIN * K)
            twin, twin_unit = _add(twin, twin_unit, tile, twin_tile, twin_scale, SWAP, IN_PLACE)
    return upright(total * unit, SWAP), upright(twin * twin_unit, SWAP)


@triton.jit
def _add(total, unit, x, w, scale, SWAP: tl.constexpr, IN_PLACE: tl.constexpr):
    """Adds a scaled product to `total * unit`.

    A large tile has no registers for the product alone, so its sums take on the product's scale.
    The tensor cores then round them, which costs about 0.1% at K = 2,048.
    """
    if IN_PLACE:
        scale = tl.maximum(scale, _LEAST_SCALE)
        return dot(x, w, total * (unit / scale), SWAP), scale
    else:
        return total + dot(x, w, None, SWAP) * scale, unit
