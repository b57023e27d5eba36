"""Latent attention, run on its compressed cache.

The matrix that expands keys is applied to the queries instead, and the one that expands values to
the result. What remains is attention with one KV head, whose value is also a part of its key.
"""

import torch
from torch import Tensor

from bringup.kernels.attention import Heads, KvCache
from bringup.kernels.batch import Batch
from bringup.kernels.linear import Rows
from bringup.kernels.sizes import PAGE
from bringup.kernels.terms import Terms
from bringup.runtime.architecture import LatentSpec
from bringup.runtime.cache import Capacity
from bringup.runtime.layers.builder import Builder
from bringup.runtime.layers.rotary import rotary_table


class LatentAttention:
    PROJECTIONS = ("q_down",), ("q_up",), ("kv_down",), ("out",)

    def __init__(self, spec: LatentSpec, name: str, build: Builder) -> None:
        weights = spec.weights(name, build.architecture.hidden_size)
        self.spec, self.ops, self.dtype = spec, build.ops, build.dtype
        self.project_in, self.project_queries, self.project_cached, self.project_out = (
            build.projection(weights, roles) for roles in self.PROJECTIONS
        )
        self.query_norm = build.norm(weights["q_norm"], self.project_queries.fp8_input)
        self.latent_norm = build.norm(weights["kv_norm"])
        expand = build.weights.matrix(weights["kv_up"]).dequantize(build.dtype)
        keys, values = expand.unflatten(0, (spec.heads, -1)).tensor_split([spec.plain_size], dim=1)
        self.to_latent, self.from_latent = keys, values.mT  # [heads, inputs, outputs]
        rotary = rotary_table(spec, build.max_length, build.device)
        self.heads = Heads(spec.heads, spec.scale, False, rotary, None)

    def allocate(self, capacity: Capacity, device: torch.device) -> KvCache:
        shapes = ((1, capacity.pages, PAGE, size) for size in self.spec.cached_sizes)
        return KvCache(*(torch.empty(shape, dtype=self.dtype, device=device) for shape in shapes))

    def __call__(self, x: Rows, cache: KvCache, batch: Batch) -> Terms:
        (queries, latent_queries), (key, latent) = self.ops.overlap(
            lambda: self._queries(x), lambda: self._key_and_value(x)
        )
        qkv = torch.cat((queries, key, latent), dim=1)
        out = self.ops.attention(qkv, self.heads, cache, batch, latent_queries).values
        out = _by_head(out.unflatten(1, (self.spec.heads, -1)), self.from_latent)
        return self.ops.linear_terms(Rows(out.flatten(1)), self.project_out)

    def _queries(self, x: Rows) -> tuple[Tensor, Tensor]:
        """[rows, heads x rotary size] and [rows, heads, latent size]"""
        _, narrow = self.ops.add_norm(self.ops.linear(x, self.project_in), (), self.query_norm)
        queries = self.ops.linear(narrow, self.project_queries).unflatten(1, (self.spec.heads, -1))
        plain, rotary = queries.tensor_split([self.spec.plain_size], dim=2)
        return _in_halves(rotary), _by_head(plain, self.to_latent)

    def _key_and_value(self, x: Rows) -> tuple[Tensor, Tensor]:
        """[rows, rotary size] and [rows, latent size]"""
        cached = self.ops.linear(x, self.project_cached)
        latent, rotary = cached.tensor_split([self.spec.latent_size], dim=1)
        _, normed = self.ops.add_norm(latent.contiguous(), (), self.latent_norm)
        return _in_halves(rotary), normed.values


def _in_halves(pairs: Tensor) -> Tensor:
    """From adjacent pairs to the order that the attention op rotates. Dot products keep."""
    return pairs.unflatten(-1, (-1, 2)).mT.flatten(1)


def _by_head(x: Tensor, weights: Tensor) -> Tensor:
    """[rows, heads, K] by [heads, K, N] to a contiguous [rows, heads, N]."""
    out = x.new_empty(*x.shape[:2], weights.shape[2])
    torch.bmm(x.transpose(0, 1), weights, out=out.transpose(0, 1))
    return out
