from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bringup.kernels.experts import Experts, Mlp
from bringup.kernels.formats import Matrix
from bringup.kernels.linear import Packed, Rows
from bringup.kernels.linear.reference import Linear, linear, pack, round_input
from bringup.kernels.route import Routes
from bringup.kernels.terms import Terms


def pack_experts(
    slots: Iterable[Mlp],
    dtype: torch.dtype,
    pack: Callable[[Sequence[Matrix], torch.dtype], Packed] = pack,
) -> Experts:
    packed = ((pack(mlp[:2], dtype), pack(mlp[2:], dtype)) for mlp in slots)
    return Experts(*map(list, zip(*packed, strict=True)))


def put_experts(into: Experts, slots: Sequence[int], new: Experts) -> None:
    """Overwrites these slots with those of `new`, in order."""
    for held, arriving in zip(into, new, strict=True):
        for slot, weight in zip(slots, arriving, strict=True):
            held[slot] = weight


def mlp(x: Rows, weights: Experts, linear: Linear = linear) -> Tensor:
    """Every row through the one slot of `weights`."""
    gate, up = linear(x, weights.gate_up[0]).chunk(2, dim=1)
    return linear(Rows(F.silu(gate) * up), weights.down[0])


def experts(x: Rows, routes: Routes, weights: Experts, linear: Linear = linear) -> Terms:
    slots, order = routes.slots.flatten().sort(stable=True)
    asked, counts = slots.unique_consecutive(return_counts=True)
    sizes = counts.tolist()
    rows = (order // routes.slots.shape[1]).split(sizes)
    shares = routes.weights.flatten()[order, None].split(sizes)
    inputs = round_input(x.values, weights.gate_up[0])  # once, for all the experts
    out = torch.zeros_like(inputs, dtype=torch.float32)
    for slot, taken, share in zip(asked.tolist(), rows, shares, strict=True):
        if slot >= 0:
            gate_up = weights.gate_up[slot]._replace(fp8_input=False)
            expert = Experts([gate_up], [weights.down[slot]])
            result = mlp(Rows(inputs.index_select(0, taken)), expert, linear)
            out.index_add_(0, taken, result.float().mul_(share))
    return Terms(out.to(inputs.dtype)[:, None])
