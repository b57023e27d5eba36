from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bringup.kernels.experts import Experts, Mlp
from bringup.kernels.formats import Matrix
from bringup.kernels.linear import Packed, Rows
from bringup.kernels.linear.reference import linear, multiply, pack, round_input
from bringup.kernels.route import Routes


def pack_experts(
    slots: Iterable[Mlp],
    dtype: torch.dtype,
    pack: Callable[[Sequence[Matrix], torch.dtype], Packed] = pack,
) -> Experts:
    packed = ((pack(mlp[:2], dtype), pack(mlp[2:], dtype)) for mlp in slots)
    return Experts(*zip(*packed, strict=True))


def experts(x: Rows, routes: Routes, weights: Experts) -> Tensor:
    """[rows, hidden] to [rows, hidden]. Routes to slots that `weights` lacks add nothing."""

    def expert(rows: Tensor, gate_up: Packed, down: Packed) -> Tensor:
        return linear(Rows(swiglu(multiply(rows, gate_up))), down)

    return weighted_sum(round_input(x.values, weights.gate_up[0]), routes, weights, expert)


def weighted_sum(
    x: Tensor, routes: Routes, weights: Experts, expert: Callable[[Tensor, Packed, Packed], Tensor]
) -> Tensor:
    slots, order = routes.slots.flatten().sort(stable=True)
    asked, counts = slots.unique_consecutive(return_counts=True)
    sizes = counts.tolist()
    rows = (order // routes.slots.shape[1]).split(sizes)
    shares = routes.weights.flatten()[order, None].split(sizes)
    out = torch.zeros_like(x, dtype=torch.float32)
    for slot, taken, share in zip(asked.tolist(), rows, shares, strict=True):
        if 0 <= slot < len(weights.down):
            result = expert(x.index_select(0, taken), weights.gate_up[slot], weights.down[slot])
            out.index_add_(0, taken, result * share)
    return out.to(x.dtype)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate) * up
