from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bringup.kernels.experts import Clamp, Experts, Mlp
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
    packed = [(pack(mlp[:2], dtype), pack(mlp[2:], dtype)) for mlp in slots]
    return Experts([gate_up for gate_up, _ in packed], [down for _, down in packed])


def put_experts(into: Experts, slots: Sequence[int], new: Experts) -> None:
    """Overwrites the matrices of these slots with those of `new`, in order."""
    for held, arriving in zip(into.matrices, new.matrices, strict=True):
        for slot, weight in zip(slots, arriving, strict=True):
            held[slot] = weight


def mlp(x: Rows, weights: Experts, linear: Linear = linear) -> Tensor:
    """Every row through the one slot of `weights`."""
    return _through(round_input(x.values, weights.gate_up[0]), weights, 0, linear)


def experts(x: Rows, routes: Routes, weights: Experts, linear: Linear = linear) -> Terms:
    slots, order = routes.slots.flatten().sort(stable=True)
    asked, counts = slots.unique_consecutive(return_counts=True)
    sizes = counts.tolist()
    rows = (order // routes.slots.shape[1]).split(sizes)
    shares = routes.weights.flatten()[order, None].split(sizes)
    kinds = {weight.fp8_input: weight for weight in weights.gate_up}
    rounded = {kind: round_input(x.values, weight) for kind, weight in kinds.items()}
    out = torch.zeros_like(x.values, dtype=torch.float32)
    for slot, taken, share in zip(asked.tolist(), rows, shares, strict=True):
        if slot >= 0:
            inputs = rounded[weights.gate_up[slot].fp8_input].index_select(0, taken)
            result = _through(inputs, weights, slot, linear)
            out.index_add_(0, taken, result.float().mul_(share))
    return Terms(out.to(x.values.dtype)[:, None])


def _through(rounded: Tensor, weights: Experts, slot: int, linear: Linear) -> Tensor:
    gate_up, down = weights.gate_up[slot]._replace(fp8_input=False), weights.down[slot]
    if weights.biases:
        first, second = (biases[slot] for biases in weights.biases)
        gate_up, down = gate_up._replace(bias=first), down._replace(bias=second)
    gate, up = linear(Rows(rounded), gate_up).chunk(2, dim=1)
    return linear(Rows(_swiglu(gate, up, weights.clamp)), down)


def _swiglu(gate: Tensor, up: Tensor, clamp: Clamp | None) -> Tensor:
    if clamp is None:
        return F.silu(gate) * up
    gate = gate.clamp(max=clamp.limit)
    return (up.clamp(-clamp.limit, clamp.limit) + 1) * gate * (clamp.alpha * gate).sigmoid()
