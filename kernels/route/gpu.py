import torch
import triton
import triton.language as tl
from torch import Tensor

from bringup.kernels.batch import Batch
from bringup.kernels.launch import await_inputs, launch
from bringup.kernels.route import Router, Routes
from bringup.kernels.tiles import ordered


def route(logits: Tensor, router: Router, batch: Batch) -> Routes:
    rows, experts = logits.shape
    routes = Routes(
        logits.new_empty(rows, router.top_k, dtype=torch.int32),
        logits.new_empty(rows, router.top_k, dtype=torch.float32),
    )
    launch(
        _route,
        (rows,),
        logits,
        batch.slots,
        router.replicas,
        router.replica_counts,
        *routes,
        EXPERTS=experts,
        TOP_K=router.top_k,
        REPLICAS=router.replicas.shape[1],
        BLOCK_E=triton.next_power_of_2(experts),
        BLOCK_K=triton.next_power_of_2(router.top_k),
        num_warps=1,
    )
    return routes


@triton.jit
def _route(
    Logits, Sequences, Replicas, ReplicaCounts, Slots, Weights,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, REPLICAS: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    row, experts, places = tl.program_id(0), tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_K)
    padding = tl.load(Sequences + row) < 0
    logits = Logits + row * EXPERTS
    keys = tl.where(experts < EXPERTS, ordered(tl.load(logits + experts, experts < EXPERTS)), 0)
    chosen = tl.zeros((BLOCK_K,), tl.int32)
    for place in tl.static_range(TOP_K):
        best = tl.min(tl.where(keys == tl.max(keys), experts, BLOCK_E))
        chosen = tl.where(places == place, best, chosen)
        keys = tl.where(experts == best, 0, keys)

    scores = tl.load(logits + chosen, places < TOP_K, -float("inf")).to(tl.float32)
    turn = 0
    if REPLICAS > 1:
        turn = row % tl.load(ReplicaCounts + chosen)
    slots = tl.load(Replicas + chosen * REPLICAS + turn)
    odds = tl.exp(scores - tl.max(scores))
    tl.store(Slots + row * TOP_K + places, tl.where(padding, -1, slots), places < TOP_K)
    tl.store(Weights + row * TOP_K + places, odds / tl.sum(odds), places < TOP_K)
