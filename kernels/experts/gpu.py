from collections.abc import Iterable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from bringup.kernels.experts import Experts, Mlp, reference
from bringup.kernels.experts.grouping import group, open_block
from bringup.kernels.launch import await_inputs, launch
from bringup.kernels.linear import Packed, Rows
from bringup.kernels.linear.gpu import empty_fp8, operands, pack, require_whole_blocks
from bringup.kernels.route import Routes
from bringup.kernels.table import Settings, Table
from bringup.kernels.tiles import GROUP, multiply, quantize, silu

SPACE = {
    "block_m": (16, 32, 64, 128),
    "up_warps": (4, 8),
    "up_stages": (2, 3, 4, 5, 6),
    "down_block_n": (64, 128),
    "down_warps": (4, 8),
    "down_stages": (2, 3, 4, 5),
}


def pack_experts(slots: Iterable[Mlp], dtype: torch.dtype) -> Experts:
    gate_up, down = reference.pack_experts(slots, dtype, pack)
    require_whole_blocks(down[0].values)
    return Experts([_stack(gate_up)], [_stack(down)])


def _stack(slots: Sequence[Packed]) -> Packed:
    scales = [slot.scales for slot in slots if slot.scales is not None]
    values = torch.stack([slot.values for slot in slots])
    return Packed(values, torch.stack(scales) if scales else None, slots[0].fp8_input)


def table_key(weights: Experts) -> str:
    (down,) = weights.down
    name = "fp8" if down.fp8_input else "bf16"
    return "experts {} slots={} hidden={} width={}".format(name, *down.values.shape)


def default_settings(routes_per_slot: float) -> Settings:
    block_m = 16 if routes_per_slot <= 10 else 32 if routes_per_slot <= 24 else 64
    return {
        "block_m": block_m,
        "up_warps": 8 if block_m == 64 else 4,
        "up_stages": 3,
        "down_block_n": 128,
        "down_warps": 4,
        "down_stages": 3,
    }


def experts(x: Rows, routes: Routes, weights: Experts, table: Table) -> Tensor:
    (gate_up,), (down,) = weights
    (rows, top_k), (slots, hidden, width) = routes.slots.shape, down.values.shape
    use = table.settings(table_key(weights), rows) or default_settings(rows * top_k / slots)
    blocks = group(routes.slots, slots, use["block_m"])
    sizes = {"SLOTS": slots, "HIDDEN": hidden, "WIDTH": width, "BLOCK_M": use["block_m"]}
    sizes["BLOCK_K"] = 128 // down.values.itemsize

    inner: tuple[Tensor, Tensor | None]
    if down.fp8_input:
        inner = empty_fp8((rows * top_k, width), x.values.device)
    else:
        inner = x.values.new_empty(rows * top_k, width), None
    launch(
        _gate_up,
        (width // GROUP.value, len(blocks.table)),
        *operands(x, gate_up),
        *blocks,
        *inner,
        TOP_K=top_k,
        num_warps=use["up_warps"],
        num_stages=use["up_stages"],
        **sizes,
    )
    results = x.values.new_empty(rows * top_k, hidden)
    launch(
        _down,
        (hidden // use["down_block_n"], len(blocks.table)),
        *inner,
        down.values,
        down.scales,
        *blocks,
        results,
        BLOCK_N=use["down_block_n"],
        num_warps=use["down_warps"],
        num_stages=use["down_stages"],
        **sizes,
    )
    out = torch.empty_like(x.values)
    launch(
        _weighted_sum,
        (rows, triton.cdiv(hidden, 1024)),
        results,
        *routes,
        out,
        SLOTS=slots,
        HIDDEN=hidden,
        TOP_K=top_k,
        BLOCK=1024,
    )
    return out


@triton.jit
def _gate_up(
    X, XScales, W, WScales, Table, Members, Out, OutScales,
    SLOTS: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program makes one group of columns, so that it can apply SwiGLU and quantise them."""
    await_inputs(PDL)
    slot, routes, live = open_block(Table, Members, SLOTS, BLOCK_M)
    if slot < 0:
        return
    column, rows = tl.program_id(0) * GROUP, routes // TOP_K
    first = slot * 2 * WIDTH + column
    if WScales is not None:
        XScales += rows * (HIDDEN // GROUP)
        WScales += first // GROUP * (HIDDEN // GROUP)
    gate, up = multiply(
        X + rows * HIDDEN, XScales, W + first * HIDDEN, WScales, HIDDEN, GROUP, BLOCK_K, WIDTH
    )
    out = silu(gate) * up
    if OutScales is not None:
        out, scales = quantize(out)
        tl.store(OutScales + routes * (WIDTH // GROUP) + tl.program_id(0), scales, live)
    tl.store(Out + routes[:, None] * WIDTH + column + tl.arange(0, GROUP), out, live[:, None])


@triton.jit
def _down(
    X, XScales, W, WScales, Table, Members, Out,
    SLOTS: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    slot, routes, live = open_block(Table, Members, SLOTS, BLOCK_M)
    if slot < 0:
        return
    column = tl.program_id(0) * BLOCK_N
    first = slot * HIDDEN + column
    if WScales is not None:
        XScales += routes * (WIDTH // GROUP)
        WScales += first // GROUP * (WIDTH // GROUP)
    out, _ = multiply(X + routes * WIDTH, XScales, W + first * WIDTH, WScales, WIDTH, BLOCK_N, BLOCK_K)
    tl.store(Out + routes[:, None] * HIDDEN + column + tl.arange(0, BLOCK_N), out, live[:, None])


@triton.jit
def _weighted_sum(
    Results, Slots, Weights, Out,
    SLOTS: tl.constexpr, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for place in tl.static_range(TOP_K):
        route = row * TOP_K + place
        slot = tl.load(Slots + route)
        held = (slot >= 0) & (slot < SLOTS)
        result = tl.load(Results + route * HIDDEN + columns, held & (columns < HIDDEN), 0.0)
        total += result.to(tl.float32) * tl.load(Weights + route, held, 0.0)
    tl.store(Out + row * HIDDEN + columns, total, columns < HIDDEN)
