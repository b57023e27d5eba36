from collections.abc import Iterable

import torch
import triton
import triton.language as tl
from torch import Tensor

from bringup.kernels.experts import Experts, Mlp
from bringup.kernels.experts.grouping import group, open_block
from bringup.kernels.launch import await_inputs, launch
from bringup.kernels.linear import Rows
from bringup.kernels.linear.gpu import gemm_of, operands, pack_tiles, shape_of
from bringup.kernels.route import Routes
from bringup.kernels.table import Settings, Table
from bringup.kernels.tiles import GROUP, silu

SPACE = {
    "block_m": (8, 16, 32, 64, 128),
    "up_warps": (4, 8),
    "up_stages": (2, 3, 4, 5, 6),
    "down_block_n": (64, 128),
    "down_warps": (2, 4, 8),
    "down_stages": (2, 3, 4, 5),
}


def pack_experts(slots: Iterable[Mlp], dtype: torch.dtype) -> Experts:
    mlps = list(slots)
    gate_up = pack_tiles([matrix for mlp in mlps for matrix in mlp[:2]], dtype)
    return Experts([gate_up], [pack_tiles([mlp[2] for mlp in mlps], dtype)])


def sizes_of(weights: Experts) -> tuple[int, int, int]:
    """Slots, hidden size and width."""
    (_, hidden), (rows, width) = shape_of(weights.gate_up[0]), shape_of(weights.down[0])
    return rows // hidden, hidden, width


def table_key(weights: Experts) -> str:
    name = gemm_of(weights.down[0]).NAME
    return "experts {} slots={} hidden={} width={}".format(name, *sizes_of(weights))


def default_settings(routes: int, weights: Experts) -> Settings:
    each = routes / sizes_of(weights)[0]
    block_m = 16 if each <= 10 else 32 if each <= 24 else 64
    if gemm_of(weights.down[0]).NAME == "fp4" and each <= 5:
        block_m = 8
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
    (rows, top_k), (slots, hidden, width) = routes.slots.shape, sizes_of(weights)
    use = table.settings(table_key(weights), rows) or default_settings(rows * top_k, weights)
    blocks = group(routes.slots, slots, use["block_m"])
    sizes = {"SLOTS": slots, "HIDDEN": hidden, "WIDTH": width, "BLOCK_M": use["block_m"]}

    inner = gemm_of(down).empty(rows * top_k, width, x.values)
    launch(
        _gate_up,
        (width // GROUP.value, len(blocks.table)),
        *operands(x, gate_up),
        *blocks,
        inner,
        MULTIPLY=gemm_of(gate_up).multiply,
        STORE=gemm_of(down).store,
        TOP_K=top_k,
        num_warps=use["up_warps"],
        num_stages=use["up_stages"],
        **sizes,
    )
    results = x.values.new_empty(rows * top_k, hidden)
    launch(
        _down,
        (hidden // use["down_block_n"], len(blocks.table)),
        inner,
        (down.values, *down.scales),
        *blocks,
        results,
        MULTIPLY=gemm_of(down).multiply,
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
    X, W, Table, Members, Out, MULTIPLY: tl.constexpr, STORE: tl.constexpr,
    SLOTS: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program makes one group of columns, so that it can apply SwiGLU and quantise them."""
    await_inputs(PDL)
    slot, routes, live = open_block(Table, Members, SLOTS, BLOCK_M)
    if slot < 0:
        return
    first = slot * 2 * WIDTH + tl.program_id(0) * GROUP
    gate, up = MULTIPLY(X, routes // TOP_K, W, first, HIDDEN, GROUP, WIDTH)
    STORE(Out, silu(gate) * up, routes, tl.program_id(0), live, WIDTH)


@triton.jit
def _down(
    X, W, Table, Members, Out, MULTIPLY: tl.constexpr,
    SLOTS: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    slot, routes, live = open_block(Table, Members, SLOTS, BLOCK_M)
    if slot < 0:
        return
    column = tl.program_id(0) * BLOCK_N
    out, _ = MULTIPLY(X, routes, W, slot * HIDDEN + column, WIDTH, BLOCK_N, 0)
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
