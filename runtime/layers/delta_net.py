"""Gated DeltaNet."""

import torch
from torch import Tensor

from bringup.kernels.batch import Batch
from bringup.kernels.delta_net import DeltaState, DeltaWeights
from bringup.kernels.linear import Rows
from bringup.kernels.norm import Norm
from bringup.runtime.architecture import DeltaNetSpec, Weight
from bringup.runtime.cache import Capacity
from bringup.runtime.layers.builder import Builder
from bringup.runtime.weights import Weights


class DeltaNet:
    PROJECTIONS = ("qkv", "z"), ("out",)

    def __init__(self, spec: DeltaNetSpec, name: str, build: Builder) -> None:
        weights = spec.weights(name, build.architecture.hidden_size)
        self.ops, self.dtype = build.ops, build.dtype
        self.project_in, self.project_out = (
            build.pack(*(weights[role] for role in roles)) for roles in self.PROJECTIONS
        )
        self.project_gates = build.pack(weights["a"], weights["b"])
        self.weights = delta_weights(spec, weights, build.weights, build.architecture.norm_eps)

    def allocate(self, capacity: Capacity, device: torch.device) -> DeltaState:
        return DeltaState.allocate(capacity.slots, self.weights, self.dtype, device)

    def __call__(self, x: Rows, state: DeltaState, batch: Batch) -> Tensor:
        qkvz, ab = self.ops.overlap(
            lambda: self.ops.linear(x, self.project_in),
            lambda: self.ops.linear(x, self.project_gates),
        )
        out = self.ops.delta_net(qkvz, ab, self.weights, state, batch)
        return self.ops.linear(Rows(out), self.project_out)


def delta_weights(
    spec: DeltaNetSpec, named: dict[str, Weight], weights: Weights, eps: float
) -> DeltaWeights:
    conv, a_log, dt_bias, norm = (
        weights.tensor(named[role]).float() for role in ("conv", "a_log", "dt_bias", "norm")
    )
    # Unlike the model's other norms, this one takes no offset.
    return DeltaWeights(
        spec.key_heads, conv[:, 0].T.contiguous(), -a_log.exp(), dt_bias, Norm(norm, eps)
    )
