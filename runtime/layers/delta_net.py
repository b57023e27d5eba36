"""Gated DeltaNet."""

import torch
from torch import Tensor

from bringup.kernels.batch import Batch
from bringup.kernels.delta_net import DeltaState, DeltaWeights
from bringup.kernels.linear import Rows
from bringup.kernels.norm import Norm
from bringup.runtime.architecture import DeltaNetSpec
from bringup.runtime.cache import Capacity
from bringup.runtime.layers.builder import Builder


class DeltaNet:
    def __init__(self, spec: DeltaNetSpec, name: str, build: Builder) -> None:
        weights = spec.weights(name, build.architecture.hidden_size)
        self.ops, self.dtype = build.ops, build.dtype
        self.project_in = build.pack(weights["qkv"], weights["z"])
        self.project_gates = build.pack(weights["a"], weights["b"])
        self.project_out = build.pack(weights["out"])
        self.weights = DeltaWeights(
            spec.key_heads,
            conv=build.vector(weights["conv"])[:, 0].T.contiguous(),
            decay_rate=-build.vector(weights["a_log"]).exp(),
            dt_bias=build.vector(weights["dt_bias"]),
            # Unlike the model's other norms, this one takes no offset.
            norm=Norm(build.vector(weights["norm"]), build.architecture.norm_eps),
        )

    def allocate(self, capacity: Capacity, device: torch.device) -> DeltaState:
        return DeltaState.allocate(capacity.slots, self.weights, self.dtype, device)

    def __call__(self, x: Rows, state: DeltaState, batch: Batch) -> Tensor:
        qkvz, ab = self.ops.overlap(
            lambda: self.ops.linear(x, self.project_in),
            lambda: self.ops.linear(x, self.project_gates),
        )
        out = self.ops.delta_net(qkvz, ab, self.weights, state, batch)
        return self.ops.linear(Rows(out), self.project_out)
