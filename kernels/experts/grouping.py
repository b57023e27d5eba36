"""Gathers each slot's routes into blocks the size of a GEMM tile. A route is `row * top_k + j`."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from bringup.kernels.launch import await_inputs, launch

_SCANNED_ROWS = 1024  # past this, it is too slow for every slot to look at every route
_RUN = tl.constexpr(128)  # routes that are counted together
# With this few routes for each slot, hardly two meet, and a block for each saves a launch.
_SPARSE = 1 / 4


class Blocks(NamedTuple):
    total: int
    table: Tensor | None  # [blocks, 4] slot, first place in `members`, length, unused
    members: Tensor | None  # [slots, rows] routes. If None, block r is route r, in slot `table[r]`


def in_order(rows: int, block_m: int) -> Blocks:
    """Each row has one route, to slot 0."""
    return Blocks(triton.cdiv(rows, block_m), None, None)


def tail_of(blocks: Blocks, block_m: int) -> int:
    """A slot's last block is often short. Up to this length, it gets a tile of this size."""
    return block_m // 4 if block_m >= 64 and blocks.members is not None else 0


def group(slots: Tensor, count: int, block_m: int) -> Blocks:
    """slots: [rows, top_k] below `count`, none twice in a row. -1 joins no block."""
    rows, top_k = slots.shape
    if rows == 1 or slots.numel() <= count * _SPARSE:
        return Blocks(slots.numel(), slots.flatten(), None)
    total = slots.numel() // block_m + count
    blocks = Blocks(total, slots.new_empty(total, 4), slots.new_empty(count, rows))
    ends, runs = None, triton.cdiv(slots.numel(), _RUN.value)
    if rows > _SCANNED_ROWS:
        ends = slots.new_empty(count, runs)  # how many routes a slot has, by the end of each run
        launch(
            _count,
            (runs,),
            slots,
            ends,
            slots.numel(),
            count,
            BLOCK=triton.next_power_of_2(max(count, 32)),
        )
        ends.cumsum_(1)
        launch(_enrol, (runs,), slots, ends, blocks.members, slots.numel(), rows)
    launch(
        _group,
        (count,),
        slots,
        ends,
        blocks.table,
        blocks.members,
        rows,
        runs,
        total,
        TOP_K=top_k,
        BLOCK_M=block_m,
        BLOCK_ROWS=max(triton.next_power_of_2(min(rows, _SCANNED_ROWS)), 128),
        BLOCK_K=triton.next_power_of_2(top_k),
        BLOCK_SLOTS=triton.next_power_of_2(count),
        num_warps=4 if rows <= 256 else 8,
    )
    return blocks


@triton.jit
def open_block(Table, Members, rows, BLOCK_M: tl.constexpr):
    """This program's slot (-1 if it has no work), and its routes' first place and number."""
    block = tl.program_id(1)
    if Table is None:
        slot, start, length = tl.zeros_like(block), block * BLOCK_M, rows - block * BLOCK_M
    elif Members is None:
        slot, start, length = tl.load(Table + block), block, 1
    else:
        slot, start = tl.load(Table + 4 * block), tl.load(Table + 4 * block + 1)
        length = tl.load(Table + 4 * block + 2)
    return slot.to(tl.int64), start, length


@triton.jit
def routes_of(Members, start, length, BLOCK_M: tl.constexpr):
    """[BLOCK_M] routes, and which are real."""
    places = tl.arange(0, BLOCK_M)
    routes = start + tl.minimum(places, length - 1)
    if Members is not None:
        routes = tl.load(Members + routes)
    return routes.to(tl.int64), places < length


@triton.jit(do_not_specialize=["count"])
def _count(Slots, Counts, count, slot_count, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    run, slots = tl.program_id(0), tl.arange(0, BLOCK)
    routes = run * _RUN + tl.arange(0, _RUN)
    asked = tl.load(Slots + routes, routes < count, -1)
    counts = tl.histogram(tl.maximum(asked, 0), BLOCK, asked >= 0)
    tl.store(Counts + slots * tl.num_programs(0) + run, counts, slots < slot_count)


@triton.jit(do_not_specialize=["count", "rows"])
def _enrol(Slots, Ends, Members, count, rows, PDL: tl.constexpr):
    """In order. Atomics would let a route's tile, and so its rounding, change from run to run."""
    await_inputs(PDL)
    run = tl.program_id(0)
    routes = run * _RUN + tl.arange(0, _RUN)
    asked = tl.load(Slots + routes, routes < count, -1)
    onward = (asked[:, None] == asked[None, :]) & (routes[:, None] <= routes[None, :])
    ends = tl.load(Ends + asked * tl.num_programs(0) + run, asked >= 0)
    tl.store(Members + asked * rows + ends - tl.sum(onward.to(tl.int32), 1), routes, asked >= 0)


@triton.jit(do_not_specialize=["count", "runs", "block_count"])
def _group(
    Slots, Ends, Table, Members, count, runs, block_count,
    TOP_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program a slot, and none hears from another. Without `Ends`, it finds its members."""
    await_inputs(PDL)
    slot = tl.program_id(0)
    if Ends is None:
        rows, places = tl.arange(0, BLOCK_ROWS)[:, None], tl.arange(0, BLOCK_K)
        routes = rows * TOP_K + places
        asked = tl.load(Slots + routes, (rows < count) & (places < TOP_K), -1)
        route = tl.max(tl.where(asked == slot, routes, -1), 1)
        hits = (route >= 0).to(tl.int32)
        tl.store(Members + slot * count + tl.cumsum(hits) - 1, route, route >= 0)
        found, before = tl.sum(hits), tl.sum(((asked >= 0) & (asked < slot)).to(tl.int32))
    else:
        lower, totals = tl.arange(0, BLOCK_SLOTS), Ends + runs - 1
        found = tl.load(totals + slot * runs)
        before = tl.sum(tl.load(totals + lower * runs, lower < slot, 0))

    # The lower slots cannot need more blocks than this, however their routes are spread.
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
