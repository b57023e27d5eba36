"""NVFP4 and MXFP4 weights, widened exactly to bf16 in registers. Activations stay bf16.

An E2M1 code moved into a bf16's sign and bits 8 to 6 is its value times 2^-126. Eight codes share
32 bits, placed so that eight integer instructions move them all. Both formats' block scales are
held as E5M3, for each 16 weights, relative to the largest in their 128 rows.

A tile's 128 channels are [4 runs, 4 quarters, 4 pairs, 2], and a word holds one pair from each
quarter of a run. In a large product, a thread holds one pair of every quarter. In a small one it
holds whole quarters, so they are multiplied in the order [quarter, run], and it keeps to one run.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from bringup.kernels.formats import Mxfp4, Nvfp4
from bringup.kernels.gemm import bf16
from bringup.kernels.gemm.layout import first_tile, stacked, tiled, zeros
from bringup.kernels.tiles import GROUP

NAME = "fp4"
DEPTH = GROUP
empty, ready, store = bf16.empty, bf16.ready, bf16.store

# Where the bits of four codes lie, lowest first. Four more lie 16 bits further round.
_PLACES = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (4, 0, 1, 3))
_WIDEN = tl.constexpr("""{
    .reg .b32 a, b, c, d;
    shf.r.wrap.b32 b, $4, $4, 3;
    shf.r.wrap.b32 c, $4, $4, 6;
    and.b32 d, $4, 0x001B001B;
    mul.lo.u32 d, d, 0x1084;  // copies at three shifts, which bring bits 4, 0, 1 and 3 home
    and.b32 a, $4, 0x81C081C0;
    and.b32 b, b, 0x81C081C0;
    and.b32 c, c, 0x81C081C0;
    and.b32 d, d, 0x81C081C0;
    mul.bf16x2 $0, a, $5;
    mul.bf16x2 $1, b, $5;
    mul.bf16x2 $2, c, $7;
    mul.bf16x2 $3, d, $7;
}""")
_SCALE_BIAS = tl.constexpr(192)  # added to E5M3 exponents, so that the products are normal numbers


def pack(parts: Sequence[Nvfp4 | Mxfp4], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Codes as int16 [N / 128, K / 128, 128, 32], block scales, and a factor for each 128 rows."""
    each = [_scales(part) for part in parts]
    scales, factors = stacked((own for own, _ in each), 8), torch.cat([own for _, own in each])
    bits = tiled(scales, 8).view(torch.int32) >> 20  # the exponent, and three bits of mantissa
    lowest = (bits.amax((1, 2, 3)) >> 3) - 31
    bits -= lowest[:, None, None, None] << 3
    codes = tiled(stacked((part.codes for part in parts), 64), 64).unflatten(3, (8, 8))
    codes *= bits[..., None] >= 0  # a block 2^31 times smaller than another counts as zero
    factors *= torch.exp2((lowest + 126 - _SCALE_BIAS.value).float())
    return _words(codes).view(torch.int16), bits.clamp_(min=0).to(torch.uint8), factors


def _scales(part: Nvfp4 | Mxfp4) -> tuple[Tensor, Tensor]:
    """[N, K / 16] and [N / 128], both fp32."""
    tile_rows = triton.cdiv(len(part.codes), GROUP.value)
    if isinstance(part, Nvfp4):
        return part.scales.float(), part.tensor_scale.expand(tile_rows)
    scales = part.scales.view(torch.float8_e8m0fnu).float().repeat_interleave(2, dim=1)
    return scales, scales.new_ones(tile_rows)


def _words(codes: Tensor) -> Tensor:
    """uint8 [..., 8 blocks, 8 pairs] to int32 [..., 16]: a word for each run and pair."""
    pairs = codes.flatten(-2).unflatten(-1, (4, 4, 4))  # [..., run, quarter, pair]
    words = torch.zeros(*codes.shape[:-2], 4, 4, dtype=torch.int32, device=codes.device)
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    for quarter, places in enumerate(_PLACES):
        homes = torch.tensor([*places, *((place + 16) % 32 for place in places)])
        words |= (bits << homes).sum(1).int().to(codes.device)[pairs[..., quarter, :].int()]
    return words.flatten(-2)


@triton.jit
def multiply(X, rows, W, first, K: tl.constexpr, BLOCK_N: tl.constexpr, TWIN: tl.constexpr):
    STEPS: tl.constexpr = K // DEPTH
    x = X[0] + rows[None, :] * K + tl.arange(0, DEPTH)[:, None]
    FEW: tl.constexpr = rows.shape[0] < 16
    words = first_tile(W[0], first, STEPS, BLOCK_N, 32)
    scales = first_tile(W[1], first, STEPS, BLOCK_N, 8)
    total = zeros(rows.shape[0], BLOCK_N, True)
    twin = total
    for step in range(STEPS):
        at, tile = step * GROUP, tl.load(x + step * DEPTH, rows[None, :] >= 0, 0.0)
        if FEW:
            tile = _by_quarter(tile)
        total = tl.dot(_widen(words + at * 32, scales + at * 8, FEW), tile, total)
        if TWIN:
            at += TWIN * STEPS
            twin = tl.dot(_widen(words + at * 32, scales + at * 8, FEW), tile, twin)
    factors = W[2] + first // GROUP
    return tl.trans(total * tl.load(factors)), tl.trans(twin * tl.load(factors + TWIN // GROUP))


@triton.jit
def _by_quarter(tile):
    """max(x, x) makes ptxas pair the registers once, where it would copy them for each product."""
    tile = tile.reshape(4, 4, 8, tile.shape[1]).permute(1, 0, 2, 3).reshape(tile.shape)
    return tl.inline_asm_elementwise("max.bf16x2 $0, $1, $1;", "=r,r", [tile], tl.bfloat16, True, 2)


@triton.jit
def _widen(Words, Scales, FEW: tl.constexpr):
    """[n, 32] halves of words and [n, 8] scales to [n, 128] bf16."""
    words, scales = tl.load(Words), tl.load(Scales)
    ROWS: tl.constexpr = words.shape[0]
    scales = scales.to(tl.uint32) * 0x100010 + _SCALE_BIAS * 0x800080  # twice, as bf16
    scales = scales.reshape(ROWS, 4, 1, 2).broadcast_to(ROWS, 4, 8, 2).reshape(ROWS, 32, 2)
    lower, upper = tl.split(scales)
    a, b, c, d = tl.inline_asm_elementwise(
        _WIDEN,
        "=r,=r,=r,=r,r,r,r,r,r",
        [words, lower, upper],
        [tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16],
        is_pure=True,
        pack=2,
    )
    wide = tl.join(tl.join(a, b), tl.join(c, d)).reshape(ROWS, 4, 8, 2, 2)
    if FEW:
        return wide.permute(0, 4, 3, 1, 2).reshape(ROWS, 128)
    else:
        return wide.permute(0, 1, 4, 3, 2).reshape(ROWS, 128)
