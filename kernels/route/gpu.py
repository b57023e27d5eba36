import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from bringup.kernels.batch import Batch
from bringup.kernels.launch import await_inputs, launch
from bringup.kernels.linear import Rows
from bringup.kernels.route import Router, Routes
from bringup.kernels.tiles import ordered

_TILE = tl.constexpr(64)  # logits, and input channels in a step


def route(x: Rows, router: Router, batch: Batch) -> tuple[Routes, Tensor]:
    (rows, hidden), weight, experts = x.values.shape, router.weight, len(router.replicas)
    # With few rows, a program's time is that of its steps, so several programs share them.
    few = rows <= 512
    parts, block_rows = (math.gcd(8, hidden // _TILE.value), 32) if few else (1, 128)
    tiles = triton.cdiv(len(weight), _TILE.value)
    logits = weight.new_empty(rows, parts, tiles * _TILE.value, dtype=torch.float32)
    sizes = {"PARTS": parts, "WIDTH": logits.shape[2]}
    launch(
        _logits,
        (tiles, triton.cdiv(rows, block_rows), parts),
        x.values,
        weight,
        logits,
        rows,
        OUTPUTS=len(weight),
        HIDDEN=hidden,
        BLOCK_ROWS=block_rows,
        num_stages=4,
        **sizes,
    )
    slots = logits.new_empty(rows, router.top_k, dtype=torch.int32)
    weights, gates = (logits.new_empty(rows, n) for n in (router.top_k, len(weight) - experts))
    replicas = router.replicas.shape[1]
    groups, kept, scale, choice_bias = router.groups or (None,) * 4
    launch(
        _route,
        (rows,),
        logits,
        router.bias,
        choice_bias,
        batch.slots,
        router.replicas,
        router.replica_counts if replicas > 1 and batch.widest >= router.turns_from else None,
        router.load,
        slots,
        weights,
        gates if gates.numel() else None,
        weight,
        EXPERTS=experts,
        TOP_K=router.top_k,
        GROUPS=groups,
        KEPT=kept,
        SCALE=scale,
        REPLICAS=replicas,
        BLOCK_E=triton.next_power_of_2(experts),
        BLOCK_K=triton.next_power_of_2(router.top_k),
        num_warps=1,
        **sizes,
    )
    return Routes(slots, weights), gates


@triton.jit(do_not_specialize=["count"])
def _logits(
    X, W, Out, count,
    OUTPUTS: tl.constexpr, HIDDEN: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    outputs, part = tl.program_id(0) * _TILE + tl.arange(0, _TILE)[None, :], tl.program_id(2)
    rows = tl.program_id(1).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    channels = part * (HIDDEN // PARTS) + tl.arange(0, _TILE)
    x = X + tl.minimum(rows, count - 1) * HIDDEN + channels[None, :]
    w = W + tl.minimum(outputs, OUTPUTS - 1) * HIDDEN + channels[:, None]
    total = tl.zeros((BLOCK_ROWS, _TILE), tl.float32)
    for start in range(0, HIDDEN // PARTS, _TILE):
        total = tl.dot(tl.load(x + start), tl.load(w + start), total)
    tl.store(Out + (rows * PARTS + part) * WIDTH + outputs, total, rows < count)


@triton.jit
def _route(
    Logits, Bias, ChoiceBias, Sequences, Replicas, ReplicaCounts, Load, Slots, Weights, Gates, Like,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, REPLICAS: tl.constexpr,
    GROUPS: tl.constexpr, KEPT: tl.constexpr, SCALE: tl.constexpr,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Without groups, logits are rounded to the type of `Like`, as any projection's output is."""
    await_inputs(PDL)
    row, experts, places = tl.program_id(0), tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_K)
    live = tl.load(Sequences + row) >= 0
    parts = Logits + (row * PARTS + tl.arange(0, PARTS)) * WIDTH
    logits = tl.sum(tl.load(parts[:, None] + experts, experts[None, :] < EXPERTS, 0.0), 0)
    if Bias is not None:
        logits += tl.load(Bias + experts, experts < EXPERTS, 0.0)
    if Gates is not None:
        gate = tl.sum(tl.load(parts + EXPERTS)).to(Like.dtype.element_ty)
        tl.store(Gates + row, tl.sigmoid(gate.to(tl.float32)))

    if GROUPS is None:
        logits = logits.to(Like.dtype.element_ty).to(tl.float32)
        keys = tl.where(experts < EXPERTS, ordered(logits), 0)
    else:
        biased = tl.sigmoid(logits) + tl.load(ChoiceBias + experts, experts < EXPERTS, 0.0)
        keys = tl.where(_in_best_groups(biased, EXPERTS, GROUPS, KEPT), ordered(biased), 0)
    chosen = tl.zeros((BLOCK_K,), tl.int32)
    for place in tl.static_range(TOP_K):
        best = tl.min(tl.where(keys == tl.max(keys), experts, BLOCK_E))
        chosen = tl.where(places == place, best, chosen)
        keys = tl.where(experts == best, 0, keys)

    turn, taken = 0, places < TOP_K
    if ReplicaCounts is not None:
        turn = row % tl.load(ReplicaCounts + chosen)
    slots = tl.load(Replicas + chosen * REPLICAS + turn)
    scores = tl.where(taken, tl.gather(logits, chosen, 0), -float("inf"))
    if GROUPS is None:
        odds = tl.exp(scores - tl.max(scores))
        weights = odds / tl.sum(odds)
    else:
        odds = tl.sigmoid(scores)
        weights = odds / tl.maximum(tl.sum(odds), 1e-20) * SCALE
    tl.store(Slots + row * TOP_K + places, tl.where(live, slots, -1), taken)
    tl.store(Weights + row * TOP_K + places, tl.where(live, weights, 0.0), taken)
    if Load is not None:
        tl.atomic_add(Load + chosen, 1, taken & live, sem="relaxed")


@triton.jit
def _in_best_groups(scores, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr):
    """Whether each expert's group is one of the best. Ties go to the lower group."""
    experts = tl.arange(0, scores.shape[0])
    own = experts // (EXPERTS // GROUPS)
    sums = tl.full(scores.shape, -float("inf"), tl.float32)  # of each expert's group
    for group in tl.static_range(GROUPS):
        members = tl.where(own == group, scores, -float("inf"))
        best, where = tl.max(members, 0, return_indices=True)
        second = tl.max(tl.where(experts == where, -float("inf"), members))
        sums = tl.where(own == group, best + second, sums)
    kept = experts < 0
    for _ in tl.static_range(KEPT):
        taken = own == tl.min(tl.where(sums == tl.max(sums), own, GROUPS - 1))
        kept, sums = kept | taken, tl.where(taken, -float("inf"), sums)
    return kept
