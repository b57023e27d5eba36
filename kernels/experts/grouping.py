"""Gathers each slot's routes into blocks the size of a GEMM tile. A route is `row * top_k + j`."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from bringup.kernels.launch import await_inputs, launch

# With this few routes for each slot, hardly two meet, and a block for each saves a launch.
_SPARSE = 1 / 4


class Blocks(NamedTuple):
    total: int
    table: Tensor | None  # [blocks, 4] slot, first place in `members`, length, unused
    members: Tensor | None  # [slots, rows] routes. If None, block r is route r, in slot `table[r]`


def in_order(rows: int, block_m: int) -> Blocks:
    """Each row has one route, to slot 0."""
    return Blocks(triton.cdiv(rows, block_m), None, None)


def group(slots: Tensor, count: int, block_m: int) -> Blocks:
    """slots: [rows, top_k] below `count`, none twice in a row. -1 joins no block."""
    rows, top_k = slots.shape
    if rows == 1 or slots.numel() <= count * _SPARSE:
        return Blocks(slots.numel(), slots.flatten(), None)
    total = slots.numel() // block_m + count
    blocks = Blocks(total, slots.new_empty(total, 4), slots.new_empty(count, rows))
    launch(
        _group,
        (count,),
        slots,
        blocks.table,
        blocks.members,
        rows,
        total,
        TOP_K=top_k,
        BLOCK_M=block_m,
        BLOCK_ROWS=128 if rows <= 256 else 1024,
        BLOCK_K=triton.next_power_of_2(top_k),
        num_warps=4 if rows <= 256 else 8,
    )
    return blocks


@triton.jit
def open_block(Table, Members, rows, BLOCK_M: tl.constexpr):
    """This program's slot (-1 if it has no work), its [BLOCK_M] routes, and which are real."""
    block, places = tl.program_id(1), tl.arange(0, BLOCK_M)
    if Table is None:
        slot, length = tl.zeros_like(block), rows - block * BLOCK_M
        routes = block * BLOCK_M + tl.minimum(places, length - 1)
    elif Members is None:
        slot, length = tl.load(Table + block), 1
        routes = tl.full((BLOCK_M,), block, tl.int32)
    else:
        slot, first = tl.load(Table + 4 * block), tl.load(Table + 4 * block + 1)
        length = tl.load(Table + 4 * block + 2)
        routes = tl.load(Members + first + tl.minimum(places, length - 1), slot >= 0)
    return slot.to(tl.int64), routes.to(tl.int64), places < length


@triton.jit(do_not_specialize=["count", "block_count"])
def _group(
    Slots, Table, Members, count, block_count,
    TOP_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """One program a slot, and none hears from another."""
    await_inputs(PDL)
    slot, places = tl.program_id(0), tl.arange(0, BLOCK_K)
    found = 0
    lower = tl.zeros((BLOCK_ROWS,), tl.int32)
    for start in range(0, count, BLOCK_ROWS):
        rows = start + tl.arange(0, BLOCK_ROWS)
        routes = rows[:, None] * TOP_K + places
        asked = tl.load(Slots + routes, (rows[:, None] < count) & (places < TOP_K), -1)
        lower += tl.sum(((asked >= 0) & (asked < slot)).to(tl.int32), 1)
        route = tl.max(tl.where(asked == slot, routes, -1), 1)
        hits = (route >= 0).to(tl.int32)
        tl.store(Members + slot * count + found + tl.cumsum(hits) - 1, route, route >= 0)
        found += tl.sum(hits)

    # The lower slots cannot need more blocks than this, however their routes are spread.
    before = tl.sum(lower)
    first = before // BLOCK_M + slot
    end = (before + found) // BLOCK_M + slot + 1
    if slot == tl.num_programs(0) - 1:
        end = block_count
    for start in range(first, end, 128):
        blocks = start + tl.arange(0, 128)
        taken = (blocks - first) * BLOCK_M
        tl.store(Table + 4 * blocks, tl.where(taken < found, slot, -1), blocks < end)
        tl.store(Table + 4 * blocks + 1, slot * count + taken, blocks < end)
        tl.store(Table + 4 * blocks + 2, found - taken, blocks < end)
