"""What layers are built from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from bringup.kernels.experts import Experts
from bringup.kernels.linear import Packed
from bringup.kernels.norm import Norm
from bringup.kernels.ops import Ops
from bringup.runtime.architecture import Architecture, Weight
from bringup.runtime.parallel.exchange import Exchange
from bringup.runtime.weights import Weights


@dataclass(frozen=True)
class Builder:
    architecture: Architecture
    weights: Weights
    ops: Ops
    exchange: Exchange
    device: torch.device
    dtype: torch.dtype
    max_length: int
    counts_load: bool = False

    def pack(self, *parts: Weight) -> Packed:
        return self.ops.pack([self.weights.matrix(part) for part in parts], self.dtype)

    def projection(self, weights: Mapping[str, Weight], roles: Sequence[str]) -> Packed:
        """Those of the roles that `weights` has, as one matrix, with their biases if any."""
        packed = self.pack(*(weights[role] for role in roles if role in weights))
        biases = [self.weights.tensor(w) for role in roles if (w := weights.get(f"{role}_bias"))]
        return packed._replace(bias=torch.cat(biases).to(self.dtype)) if biases else packed

    def mlp(self, weights: Sequence[Weight]) -> Experts:
        return self.ops.pack_experts([[*map(self.weights.matrix, weights)]], self.dtype)

    def norm(self, weight: Weight, fp8_output: bool = False) -> Norm:
        model = self.architecture
        # In bf16, the sum would lose small weights.
        scale = self.weights.tensor(weight).float() + model.norm_offset
        return Norm(scale, model.norm_eps, model.residual_scale, fp8_output)
