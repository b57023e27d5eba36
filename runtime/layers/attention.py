"""Grouped-query attention."""

import torch

from bringup.kernels.attention import Heads, KvCache
from bringup.kernels.batch import Batch
from bringup.kernels.linear import Rows
from bringup.kernels.sizes import PAGE
from bringup.kernels.terms import Terms
from bringup.runtime.architecture import AttentionSpec
from bringup.runtime.cache import Capacity
from bringup.runtime.layers.builder import Builder
from bringup.runtime.layers.rotary import rotary_table


class Attention:
    PROJECTIONS = ("q", "k", "v"), ("out",)

    def __init__(self, spec: AttentionSpec, name: str, build: Builder) -> None:
        weights = spec.weights(name, build.architecture.hidden_size)
        self.spec, self.ops, self.dtype = spec, build.ops, build.dtype
        self.project_in, self.project_out = (
            build.projection(weights, roles) for roles in self.PROJECTIONS
        )
        norms = None
        if spec.qk_norm:
            norms = build.norm(weights["q_norm"]), build.norm(weights["k_norm"])
        self.heads = Heads(
            spec.heads,
            spec.scale,
            spec.gated,
            rotary_table(spec, build.max_length, build.device),
            norms,
            self.project_out.fp8_input,
            build.weights.tensor(weights["sinks"]).float() if spec.sinks else None,
            spec.window,
        )

    def allocate(self, capacity: Capacity, device: torch.device) -> KvCache:
        shape = (2, self.spec.kv_heads, capacity.pages, PAGE, self.spec.head_size)
        return KvCache(*torch.empty(shape, dtype=self.dtype, device=device))

    def __call__(self, x: Rows, cache: KvCache, batch: Batch) -> Terms:
        qkv = self.ops.linear(x, self.project_in)
        out = self.ops.attention(qkv, self.heads, cache, batch, None)
        return self.ops.linear_terms(out, self.project_out)
