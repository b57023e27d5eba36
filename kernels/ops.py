"""The table of ops that models are written against, and its torch references."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bringup.kernels.attention import Heads, KvCache
from bringup.kernels.attention.reference import attention
from bringup.kernels.batch import Batch
from bringup.kernels.delta_net import DeltaState, DeltaWeights
from bringup.kernels.delta_net.reference import delta_net
from bringup.kernels.experts import Experts, Mlp
from bringup.kernels.experts.reference import experts, mlp, pack_experts, put_experts
from bringup.kernels.formats import Matrix
from bringup.kernels.linear import Packed, Rows
from bringup.kernels.linear.reference import Linear, linear, linear_terms, pack
from bringup.kernels.norm import Norm
from bringup.kernels.norm.reference import add_norm
from bringup.kernels.route import Router, Routes
from bringup.kernels.route.reference import route
from bringup.kernels.sample import Draws
from bringup.kernels.sample.reference import sample
from bringup.kernels.terms import Terms

Branch = Callable[[], Any]
Pack = Callable[[Sequence[Matrix], torch.dtype], Packed]


@dataclass(frozen=True)
class Ops:
    name: str
    pack: Pack
    pack_experts: Callable[[Iterable[Mlp], torch.dtype], Experts]
    put_experts: Callable[[Experts, Sequence[int], Experts], None]
    linear: Linear
    linear_terms: Callable[[Rows, Packed], Terms]
    add_norm: Callable[[Tensor, Sequence[Terms], Norm], tuple[Tensor, Rows]]
    attention: Callable[[Tensor, Heads, KvCache, Batch, Tensor | None], Rows]
    delta_net: Callable[[Tensor, Tensor, DeltaWeights, DeltaState, Batch], Rows]
    route: Callable[[Rows, Router, Batch], tuple[Routes, Tensor]]
    experts: Callable[[Rows, Routes, Experts], Terms]
    mlp: Callable[[Rows, Experts], Tensor]
    sample: Callable[[Tensor, Draws], Tensor]
    overlap: Callable[[Branch, Branch], tuple[Any, Any]]


def overlap(large: Branch, small: Branch) -> tuple[Any, Any]:
    """The results of two computations that do not depend on each other."""
    return large(), small()


REFERENCE = Ops(
    "torch",
    pack=pack,
    pack_experts=pack_experts,
    put_experts=put_experts,
    linear=linear,
    linear_terms=linear_terms,
    add_norm=add_norm,
    attention=attention,
    delta_net=delta_net,
    route=route,
    experts=experts,
    mlp=mlp,
    sample=sample,
    overlap=overlap,
)


def references_with(pack: Pack, linear: Linear) -> Ops:
    """The references, with every matrix that can be quantised going through these two."""
    return replace(
        REFERENCE,
        pack=pack,
        pack_experts=partial(pack_experts, pack=pack),
        linear=linear,
        linear_terms=partial(linear_terms, linear=linear),
        experts=partial(experts, linear=linear),
        mlp=partial(mlp, linear=linear),
    )
