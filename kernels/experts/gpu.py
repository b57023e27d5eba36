from collections.abc import Iterable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from bringup.kernels.experts import Experts, Mlp
from bringup.kernels.experts.grouping import Blocks, group, in_order, open_block, routes_of, tail_of
from bringup.kernels.gemm import bf16
from bringup.kernels.gemm.layout import part_of
from bringup.kernels.launch import await_inputs, launch
from bringup.kernels.linear import Rows
from bringup.kernels.linear.gpu import gemm_of, operands, pack_tiles, parts_of, shape_of
from bringup.kernels.route import Routes
from bringup.kernels.table import TOKEN_COUNTS, Settings, Table
from bringup.kernels.terms import Terms
from bringup.kernels.tiles import GROUP, silu

_SMALL_BLOCK = 32  # routes, when larger blocks would leave most SMs idle


def pack_experts(slots: Iterable[Mlp], dtype: torch.dtype) -> Experts:
    mlps = list(slots)
    gate_up = pack_tiles([matrix for mlp in mlps for matrix in mlp[:2]], dtype)
    return Experts([gate_up], [pack_tiles([mlp[2] for mlp in mlps], dtype)])


def put_experts(into: Experts, slots: Sequence[int], new: Experts) -> None:
    """In place, so that CUDA graphs see it."""
    count = sizes_of(into)[0]
    for (held,), (arriving,) in zip(into.matrices, new.matrices, strict=True):
        tensors = (held.values, *held.scales), (arriving.values, *arriving.scales)
        for target, source in zip(*tensors, strict=True):
            for slot, piece in zip(slots, source.chunk(len(slots)), strict=True):
                target.unflatten(0, (count, -1))[slot].copy_(piece)


def sizes_of(weights: Experts) -> tuple[int, int, int]:
    """Slots, hidden size and width, with their padding."""
    (_, hidden), (rows, width) = shape_of(weights.gate_up[0]), shape_of(weights.down[0])
    return rows // hidden, hidden, width


def table_key(weights: Experts) -> str:
    name = gemm_of(weights.down[0]).NAME
    return "experts {} slots={} hidden={} width={}".format(name, *sizes_of(weights))


def default_settings(all_routes: int, weights: Experts, ranks: int = 1) -> Settings:
    routes, slots, name = all_routes // ranks, sizes_of(weights)[0], gemm_of(weights.down[0]).NAME
    sizes = {5: 8 if name == "fp4" else 16, 10: 16, 24: 32, 96: 64}  # by routes for each slot
    largest = 64 if name == "fp4" else 128
    block_m = next((size for most, size in sizes.items() if routes <= most * slots), largest)
    up = down = 128, 4, 3
    if _leaves_sms_idle(routes, weights, block_m):
        block_m = min(block_m, _SMALL_BLOCK)
        up = (64, 4, 8) if _parts_of(all_routes, weights) == 1 else (128, 4, 4)
    elif block_m == 128:
        up = 128, 8, 4
    elif block_m == 64 and name != "fp4":
        up = 64, 4, 3
    elif block_m == 8:
        down = 128, 2, 3
    names = "up_block_n", "up_warps", "up_stages", "down_block_n", "down_warps", "down_stages"
    return {"block_m": block_m, **dict(zip(names, (*up, *down), strict=True))}


def _leaves_sms_idle(routes: int, weights: Experts, block_m: int) -> bool:
    slots, _, width = sizes_of(weights)
    return min(routes, slots + routes // block_m) * width <= 64 * GROUP.value


def _parts_of(routes: int, weights: Experts) -> int:
    """Of K, in the first GEMM. Other ranks' routes count, since the grid has programs for them."""
    is_small = _leaves_sms_idle(routes, weights, _SMALL_BLOCK)
    return parts_of(routes, weights.gate_up[0]) if is_small else 1


def experts(x: Rows, routes: Routes, weights: Experts, table: Table) -> Terms:
    rows = len(routes.slots)
    # Past the tuned counts, each slot has more routes than the tuned tile was chosen for.
    tuned = table.settings(table_key(weights), rows) if rows <= TOKEN_COUNTS[-1] else None
    use = tuned or default_settings(routes.slots.numel(), weights, routes.ranks)
    blocks = group(routes.slots, sizes_of(weights)[0], use["block_m"])
    return Terms(_results(x, blocks, routes.slots.shape[1], weights, use), routes.weights)


def mlp(x: Rows, weights: Experts, table: Table) -> Tensor:
    rows = len(x.values)
    use = table.settings(table_key(weights), rows) or default_settings(rows, weights)
    return _results(x, in_order(rows, use["block_m"]), 1, weights, use)[:, 0]


def _results(x: Rows, blocks: Blocks, top_k: int, weights: Experts, use: Settings) -> Tensor:
    """[rows, top_k, hidden], unwritten for routes that are in no block."""
    rows, (_, hidden, width), (down,) = len(x.values), sizes_of(weights), weights.down
    tail = tail_of(blocks, use["block_m"])
    sizes = {"HIDDEN": hidden, "WIDTH": width, "BLOCK_M": use["block_m"], "TAIL": tail}
    inner = _inner(x, blocks, top_k, weights, use, sizes)
    results = x.values.new_empty(rows, top_k, x.values.shape[1])
    launch(
        _down,
        (hidden // use["down_block_n"], blocks.total),
        inner,
        (down.values, *down.scales),
        weights.biases[1] if weights.biases else None,
        blocks.table,
        blocks.members,
        results,
        rows,
        MULTIPLY=gemm_of(down).multiply,
        OUTPUTS=results.shape[2],
        BLOCK_N=use["down_block_n"],
        num_warps=use["down_warps"],
        num_stages=use["down_stages"],
        **sizes,
    )
    return results


def _inner(
    x: Rows, blocks: Blocks, top_k: int, weights: Experts, use: Settings, sizes: dict[str, int]
) -> tuple[Tensor, ...]:
    """[rows x top_k, width] after SwiGLU, in the form that the down projection reads."""
    (gate_up,), (down,) = weights.matrices
    bias = weights.biases[0] if weights.biases else None
    clamp = dict(zip(("ALPHA", "LIMIT"), weights.clamp or (None, None), strict=True))
    routes, width = len(x.values) * top_k, sizes["WIDTH"]
    parts = _parts_of(routes, weights)
    # Only a program that has a whole group of columns can quantise them.
    form = gemm_of(down) if use["up_block_n"] == GROUP.value or parts > 1 else bf16
    inner = form.empty(routes, width, x.values)
    partial = None
    if parts > 1:
        partial = x.values.new_empty(routes, parts, 2, width, dtype=torch.float32)
    launch(
        _gate_up,
        (width // use["up_block_n"], blocks.total, parts),
        *operands(x, gate_up),
        bias,
        blocks.table,
        blocks.members,
        inner,
        partial,
        len(x.values),
        MULTIPLY=gemm_of(gate_up).multiply,
        STORE=form.store,
        TOP_K=top_k,
        OUTPUTS=width if bias is None else bias.shape[1] // 2,
        PARTS=parts,
        BLOCK_N=use["up_block_n"],
        num_warps=use["up_warps"],
        num_stages=use["up_stages"],
        **clamp,
        **sizes,
    )
    if parts > 1:
        grid, constants = (width // GROUP.value, routes), {"WIDTH": width, "PARTS": parts, **clamp}
        launch(_activate, grid, partial, inner, STORE=form.store, num_warps=1, **constants)
    return operands(Rows(inner[0]), down)[0] if form is bf16 else inner


@triton.jit(do_not_specialize=["rows"])
def _gate_up(
    X, W, Bias, Table, Members, Out, Partial, rows, MULTIPLY: tl.constexpr, STORE: tl.constexpr,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, TOP_K: tl.constexpr,
    ALPHA: tl.constexpr, LIMIT: tl.constexpr, PARTS: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, TAIL: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program makes the same columns of gate and up, so that it can apply SwiGLU.

    If it has only a part of K, it leaves that to `_activate`.
    """
    await_inputs(PDL)
    slot, start, length = open_block(Table, Members, rows, BLOCK_M)
    if slot < 0:
        return
    column, part = tl.program_id(0) * BLOCK_N, tl.program_id(2) if PARTS > 1 else 0
    for short in tl.static_range(2 if TAIL else 1):
        if (length <= TAIL) == short:
            routes, live = routes_of(Members, start, length, TAIL if short else BLOCK_M)
            inputs, first = part_of(routes // TOP_K, live, slot * 2 * WIDTH + column, part, PARTS)
            gate, up = MULTIPLY(X, inputs, W, first, HIDDEN // PARTS, BLOCK_N, WIDTH * PARTS)
            columns = column + tl.arange(0, BLOCK_N)[None, :]
            if Bias is not None:
                biases = Bias + slot * 2 * OUTPUTS + columns
                wanted = (columns < OUTPUTS) & (part == 0)
                gate += tl.load(biases, wanted, 0.0)
                up += tl.load(biases + OUTPUTS, wanted, 0.0)
            if PARTS == 1:
                STORE(Out, _swiglu(gate, up, ALPHA, LIMIT), routes, tl.program_id(0), live, WIDTH)
            else:
                gates = Partial + (routes[:, None] * PARTS + part) * 2 * WIDTH + columns
                tl.store(gates, gate, live[:, None])
                tl.store(gates + WIDTH, up, live[:, None])


@triton.jit
def _activate(
    Partial, Out, STORE: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr,
    ALPHA: tl.constexpr, LIMIT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    group, route = tl.program_id(0), tl.program_id(1) + tl.arange(0, 1)
    parts = route[:, None] * PARTS + tl.arange(0, PARTS)[:, None]
    gates = Partial + parts * 2 * WIDTH + group * GROUP + tl.arange(0, GROUP)
    gate = tl.sum(tl.load(gates), 0, keep_dims=True)
    up = tl.sum(tl.load(gates + WIDTH), 0, keep_dims=True)
    STORE(Out, _swiglu(gate, up, ALPHA, LIMIT), route, group, route >= 0, WIDTH)


@triton.jit
def _swiglu(gate, up, ALPHA: tl.constexpr, LIMIT: tl.constexpr):
    if LIMIT is None:
        return silu(gate) * up
    else:
        gate = tl.minimum(gate, LIMIT)
        return (tl.clamp(up, -LIMIT, LIMIT) + 1) * gate * tl.sigmoid(ALPHA * gate)


@triton.jit(do_not_specialize=["rows"])
def _down(
    X, W, Bias, Table, Members, Out, rows, MULTIPLY: tl.constexpr,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TAIL: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    slot, start, length = open_block(Table, Members, rows, BLOCK_M)
    if slot < 0:
        return
    for short in tl.static_range(2 if TAIL else 1):
        if (length <= TAIL) == short:
            routes, live = routes_of(Members, start, length, TAIL if short else BLOCK_M)
            column, inputs = tl.program_id(0) * BLOCK_N, tl.where(live, routes, -1)
            out, _ = MULTIPLY(X, inputs, W, slot * HIDDEN + column, WIDTH, BLOCK_N, 0)
            columns, mask = column + tl.arange(0, BLOCK_N)[None, :], live[:, None]
            if Bias is not None:
                out += tl.load(Bias + slot * OUTPUTS + columns, columns < OUTPUTS)
            if OUTPUTS < HIDDEN:
                mask &= columns < OUTPUTS
            tl.store(Out + routes[:, None] * OUTPUTS + columns, out, mask)
