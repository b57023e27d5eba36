"""Weights lie in tiles of 128 rows, so that each step of a program reads one run of memory."""

import triton
import triton.language as tl
from torch import Tensor

from bringup.kernels.tiles import GROUP


def tiled(matrix: Tensor, width: int) -> Tensor:
    """[N, K] to [N / 128, K / width, 128, width]."""
    blocks = matrix.unflatten(1, (-1, width)).unflatten(0, (-1, GROUP.value))
    return blocks.transpose(1, 2).contiguous()


@triton.jit
def first_tile(W, first, STEPS: tl.constexpr, BLOCK_N: tl.constexpr, WIDTH: tl.constexpr):
    """[BLOCK_N, WIDTH] pointers. The next step's are `GROUP * WIDTH` further on."""
    start = W + (first // GROUP * STEPS * GROUP + first % GROUP) * WIDTH
    return start + tl.arange(0, BLOCK_N)[:, None] * WIDTH + tl.arange(0, WIDTH)


@triton.jit
def zeros(ROWS: tl.constexpr, BLOCK_N: tl.constexpr, SWAP: tl.constexpr):
    """With `SWAP`, weights take the tensor core's wide side, and products are transposed."""
    return tl.zeros((BLOCK_N if SWAP else ROWS, ROWS if SWAP else BLOCK_N), tl.float32)


@triton.jit
def dot(x, w, total, SWAP: tl.constexpr):
    if SWAP:
        total = tl.dot(w, tl.trans(x), total)
    else:
        total = tl.dot(x, tl.trans(w), total)
    return total


@triton.jit
def upright(total, SWAP: tl.constexpr):
    if SWAP:
        total = tl.trans(total)
    return total
