"""16-bit weights and activations."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from bringup.kernels.formats import Bf16
from bringup.kernels.gemm.layout import dot, first_tile, stacked, tiled, upright, zeros
from bringup.kernels.linear import Rows
from bringup.kernels.tiles import GROUP

NAME = "bf16"
DEPTH = tl.constexpr(64)  # input channels in a tile


def pack(parts: Sequence[Bf16], dtype: torch.dtype) -> tuple[Tensor, ...]:
    return (tiled(stacked((part.dequantize(dtype) for part in parts), GROUP.value), DEPTH.value),)


def empty(rows: int, width: int, like: Tensor) -> tuple[Tensor, ...]:
    return (like.new_empty(rows, width),)


def ready(x: Rows) -> tuple[Tensor, ...] | None:
    return (x.values,)


@triton.jit
def store(Out, values, rows, group, live, K: tl.constexpr):
    at = rows[:, None] * K + group * values.shape[1] + tl.arange(0, values.shape[1])
    tl.store(Out[0] + at, values, live[:, None])


@triton.jit
def multiply(X, rows, W, first, K: tl.constexpr, BLOCK_N: tl.constexpr, TWIN: tl.constexpr):
    SWAP: tl.constexpr = rows.shape[0] < 64
    x = X[0] + rows[:, None] * K + tl.arange(0, DEPTH)
    w = first_tile(W[0], first, K // DEPTH, BLOCK_N, DEPTH)
    total = zeros(rows.shape[0], BLOCK_N, SWAP)
    twin = total
    for step in range(K // DEPTH):
        tile, at = tl.load(x + step * DEPTH, rows[:, None] >= 0, 0.0), w + step * (GROUP * DEPTH)
        total = dot(tile, tl.load(at), total, SWAP)
        if TWIN:
            twin = dot(tile, tl.load(at + TWIN * K), twin, SWAP)
    return upright(total, SWAP), upright(twin, SWAP)
