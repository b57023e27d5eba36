"""Sampling with no sort: both cut-offs are found by bisection on the logits' bits.

The top k logits all lie in the k blocks with the highest maxima, so only those are searched.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bringup.kernels.launch import await_inputs, launch
from bringup.kernels.sample import Draws
from bringup.kernels.tiles import ordered

_BLOCK = tl.constexpr(128)  # logits
_TILE = tl.constexpr(32)  # blocks


def sample(logits: Tensor, draws: Draws) -> Tensor:
    rows, vocabulary = logits.shape
    blocks = triton.cdiv(vocabulary, _BLOCK.value)
    maxima = logits.new_empty(rows, blocks)
    kept, out = (logits.new_empty(n, dtype=torch.int32) for n in (rows * blocks, rows))
    sizes = {"VOCABULARY": vocabulary, "BLOCKS": blocks}
    launch(_block_maxima, (triton.cdiv(blocks, _TILE.value), rows), logits, maxima, **sizes)
    launch(
        _draw,
        (rows,),
        logits,
        maxima,
        kept,
        *draws,
        out,
        ALL_BLOCKS=triton.next_power_of_2(blocks),
        BITS=16 if logits.dtype == torch.bfloat16 else 32,
        num_warps=8,
        **sizes,
    )
    return out


@triton.jit
def _block_maxima(
    Logits, Maxima, VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, PDL: tl.constexpr
):
    await_inputs(PDL)
    row, blocks = tl.program_id(1).to(tl.int64), tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    tokens = blocks[:, None] * _BLOCK + tl.arange(0, _BLOCK)
    logits = tl.load(Logits + row * VOCABULARY + tokens, tokens < VOCABULARY, -float("inf"))
    tl.store(Maxima + row * BLOCKS + blocks, tl.max(logits, 1), blocks < BLOCKS)


@triton.jit
def _draw(
    Logits, Maxima, Kept, Temperature, TopK, TopP, Uniform, Out,
    VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, ALL_BLOCKS: tl.constexpr, BITS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, ALL_BLOCKS)
    top_k, top_p = tl.load(TopK + row), tl.load(TopP + row)
    maxima = tl.load(Maxima + row * BLOCKS + blocks, blocks < BLOCKS, -float("inf"))
    keys = ordered(maxima)
    cut = tl.full((), 0, tl.uint32)
    for bit in range(BITS):
        trial = _with_bit(cut, bit)
        cut = tl.where(tl.sum((keys >= trial).to(tl.int32)) >= top_k, trial, cut)
    keep = ((keys >= cut) & (blocks < BLOCKS)).to(tl.int32)
    tl.store(Kept + row * BLOCKS + tl.cumsum(keep) - 1, blocks, keep == 1)
    tl.debug_barrier()

    count, highest = tl.sum(keep), tl.max(maxima).to(tl.float32)
    logits, kept = Logits + row * VOCABULARY, Kept + row * BLOCKS
    source = logits, kept, count, highest, 1 / tl.load(Temperature + row)
    # The first tile stays in registers. With a small top-k there is no other.
    candidates = source, _load(source, 0, VOCABULARY)
    cut = tl.full((), 0, tl.uint32)
    if top_k < VOCABULARY:
        cut = _bisect(candidates, top_k.to(tl.float32), VOCABULARY, BITS, False)
    if top_p < 1:
        wanted = top_p * _measure(candidates, cut, VOCABULARY, True)
        cut = tl.maximum(
            cut, _bisect(candidates, tl.maximum(wanted, 1e-30), VOCABULARY, BITS, True)
        )

    # The last token whose share begins at or before the target. Rounding cannot leave none.
    target = tl.load(Uniform + row) * _measure(candidates, cut, VOCABULARY, True)
    choice = 0
    for start in range(0, count, _TILE):
        tile = _load(source, start, VOCABULARY)
        tokens, odds = tile[0], _reaching(tile, cut, True)
        masses = tl.sum(odds, 1)
        begins = (tl.cumsum(masses) - masses)[:, None] + (tl.cumsum(odds, 1) - odds)
        choice = tl.maximum(choice, tl.max(tl.where((odds > 0) & (begins <= target), tokens, 0)))
        target -= tl.sum(masses)
    tl.store(Out + row, choice)


@triton.jit
def _with_bit(key, bit):
    return key | (tl.full((), 1, tl.uint32) << tl.cast(31 - bit, tl.uint32))


@triton.jit
def _load(source, start, VOCABULARY: tl.constexpr):
    """A tile of token ids, their logits' keys, and their odds. Both are 0 where there is none."""
    logits, kept, count, highest, coldness = source
    places = start + tl.arange(0, _TILE)[:, None]
    tokens = tl.load(kept + places, places < count, 0) * _BLOCK + tl.arange(0, _BLOCK)
    live = (places < count) & (tokens < VOCABULARY)
    values = tl.load(logits + tokens, live, highest).to(tl.float32)
    odds = tl.where(live, tl.exp((values - highest) * coldness), 0.0)
    return tokens, tl.where(live, ordered(values), 0), odds


@triton.jit
def _measure(candidates, cut, VOCABULARY: tl.constexpr, BY_ODDS: tl.constexpr):
    """The number of tokens that reach `cut`, or the sum of their odds."""
    source, first = candidates
    total = _reaching(first, cut, BY_ODDS)
    for start in range(_TILE, source[2], _TILE):
        total += _reaching(_load(source, start, VOCABULARY), cut, BY_ODDS)
    return tl.sum(total)


@triton.jit
def _reaching(tile, cut, BY_ODDS: tl.constexpr):
    _, keys, odds = tile
    return tl.where(keys >= cut, odds if BY_ODDS else 1.0, 0.0)


@triton.jit
def _bisect(
    candidates, wanted, VOCABULARY: tl.constexpr, BITS: tl.constexpr, BY_ODDS: tl.constexpr
):
    """The highest cut that still measures `wanted`."""
    cut = tl.full((), 0, tl.uint32)
    for bit in range(BITS):
        trial = _with_bit(cut, bit)
        cut = tl.where(_measure(candidates, trial, VOCABULARY, BY_ODDS) >= wanted, trial, cut)
    return cut
