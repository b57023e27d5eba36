"""The table of ops that models are written against, and its torch references."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bringup.kernels.attention import Heads, KvCache
from bringup.kernels.attention.reference import attention
from bringup.kernels.batch import Batch
from bringup.kernels.delta_net import DeltaState, DeltaWeights
from bringup.kernels.delta_net.reference import delta_net
from bringup.kernels.experts import Experts, Mlp
from bringup.kernels.experts.reference import experts, pack_experts
from bringup.kernels.formats import Matrix
from bringup.kernels.linear import Packed, Rows
from bringup.kernels.linear.reference import linear, pack
from bringup.kernels.norm import Norm
from bringup.kernels.norm.reference import add_norm
from bringup.kernels.route import Router, Routes
from bringup.kernels.route.reference import route
from bringup.kernels.sample import Draws
from bringup.kernels.sample.reference import sample

Branch = Callable[[], Tensor]


@dataclass(frozen=True)
class Ops:
    name: str
    pack: Callable[[Sequence[Matrix], torch.dtype], Packed]
    pack_experts: Callable[[Iterable[Mlp], torch.dtype], Experts]
    linear: Callable[[Rows, Packed], Tensor]
    add_norm: Callable[[Tensor, Sequence[Tensor], Norm], tuple[Tensor, Rows]]
    attention: Callable[[Tensor, Heads, KvCache, Batch], Rows]
    delta_net: Callable[[Tensor, Tensor, DeltaWeights, DeltaState, Batch], Rows]
    route: Callable[[Tensor, Router, Batch], Routes]
    experts: Callable[[Rows, Routes, Experts], Tensor]
    sample: Callable[[Tensor, Draws], Tensor]
    overlap: Callable[[Branch, Branch], tuple[Tensor, Tensor]]


def overlap(large: Branch, small: Branch) -> tuple[Tensor, Tensor]:
    """The results of two computations that do not depend on each other."""
    return large(), small()


REFERENCE = Ops(
    "torch",
    pack=pack,
    pack_experts=pack_experts,
    linear=linear,
    add_norm=add_norm,
    attention=attention,
    delta_net=delta_net,
    route=route,
    experts=experts,
    sample=sample,
    overlap=overlap,
)
