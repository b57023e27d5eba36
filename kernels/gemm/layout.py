"""Weights lie in tiles of 128 rows, so that each step of a program reads one run of memory."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from bringup.kernels.tiles import GROUP


def stacked(parts: Iterable[Tensor], columns: int) -> Tensor:
    """One below another, each padded with zeros to multiples of 128 rows and of `columns`."""
    padding = ((p, (0, -p.shape[1] % columns, 0, -len(p) % GROUP.value)) for p in parts)
    return torch.cat([F.pad(part, more) if any(more) else part for part, more in padding])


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
def part_of(rows, live, first, part, PARTS: tl.constexpr):
    """The `rows` and `first` with which `multiply` covers only a part of K.

    In memory, such a part looks like a row of its own in X, and like 128 such rows in W.
    """
    if PARTS > 1:
        rows, first = rows * PARTS + part, (first // GROUP * PARTS + part) * GROUP + first % GROUP
    return tl.where(live, rows, -1), first


@triton.jit
def zeros(ROWS: tl.constexpr, BLOCK_N: tl.constexpr, SWAP: tl.constexpr):
    """With `SWAP`, weights take the tensor core's wide side, and products are transposed."""
    return tl.zeros((BLOCK_N if SWAP else ROWS, ROWS if SWAP else BLOCK_N), tl.float32)


@triton.jit
def dot(x, w, total, SWAP: tl.constexpr):
    return tl.dot(w, tl.trans(x), total) if SWAP else tl.dot(x, tl.trans(w), total)


@triton.jit
def upright(total, SWAP: tl.constexpr):
    return tl.trans(total) if SWAP else total
