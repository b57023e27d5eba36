"""Gated DeltaNet."""

import torch

from bringup.kernels.batch import Batch
from bringup.kernels.delta_net import DeltaState, DeltaWeights
from bringup.kernels.linear import Rows
from bringup.kernels.norm import Norm
from bringup.kernels.terms import Terms
from bringup.runtime.architecture import DeltaNetSpec
from bringup.runtime.cache import Capacity
from bringup.runtime.layers.builder import Builder


class DeltaNet:
    PROJECTIONS = ("qkv", "z"), ("out",)

    def __init__(self, spec: DeltaNetSpec, name: str, build: Builder) -> None:
        weights = spec.weights(name, build.architecture.hidden_size)
        self.ops, self.dtype = build.ops, build.dtype
        self.project_in, self.project_out = (
            build.pack(*(weights[role] for role in roles)) for roles in self.PROJECTIONS
        )
        self.project_gates = build.pack(weights["a"], weights["b"])
        # Unlike the model's other norms, this one takes no offset.
        scale = build.weights.tensor(weights["norm"]).float()
        norm = Norm(scale, build.architecture.norm_eps, fp8_output=self.project_out.fp8_input)
        conv, a_log, dt_bias = (
            build.weights.tensor(weights[role]).float() for role in ("conv", "a_log", "dt_bias")
        )
        taps = conv[:, 0].T.contiguous()
        self.weights = DeltaWeights(spec.key_heads, taps, -a_log.exp(), dt_bias, norm)

    def allocate(self, capacity: Capacity, device: torch.device) -> DeltaState:
        return DeltaState.allocate(capacity.slots, self.weights, self.dtype, device)

    def __call__(self, x: Rows, state: DeltaState, batch: Batch) -> Terms:
        qkvz, ab = self.ops.overlap(
            lambda: self.ops.linear(x, self.project_in),
            lambda: self.ops.linear(x, self.project_gates),
        )
        out = self.ops.delta_net(qkvz, ab, self.weights, state, batch)
        return self.ops.linear_terms(out, self.project_out)
