"""The routed experts and the shared one, or a dense MLP in their place."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bringup.kernels.batch import Batch
from bringup.kernels.experts import Clamp, Experts
from bringup.kernels.linear import Rows
from bringup.kernels.route import Groups, Router
from bringup.kernels.terms import Terms
from bringup.runtime.architecture import ExpertWeights
from bringup.runtime.eplb.replicas import replica_tables
from bringup.runtime.layers.builder import Builder

# With fewer tokens than this for each expert, reading its weights takes longer than the
# arithmetic, and a second replica would only read them again.
TURNS_FROM_TOKENS = 128


class Change(NamedTuple):
    """What a rank needs for a layer's next placement, already on the device."""

    tables: Sequence[Tensor]  # as `Router.replicas` and `Router.replica_counts`
    slots: list[int]  # this rank's that get another expert
    weights: Experts | None  # for those slots


class Dense:
    def __init__(self, layer: int, build: Builder) -> None:
        self.ops, self.experts = build.ops, build.mlp(build.architecture.dense_mlp(layer))

    def __call__(self, x: Rows, batch: Batch) -> tuple[Terms, ...]:
        return (Terms(self.ops.mlp(x, self.experts)[:, None]),)


class Moe:
    served: Tensor  # [rows, top_k] the local slots that the latest batch asked for

    def __init__(self, layer: int, build: Builder) -> None:
        model, placement = build.architecture, build.exchange.placement
        self.layer, self.build, self.ops, self.exchange = layer, build, build.ops, build.exchange
        spec = model.moe
        weights = spec.weights(model.layer_name(layer), model.hidden_size)
        plain = {
            role: build.weights.tensor(weights[role])
            for role in ("router", "shared_gate", "router_bias", "choice_bias")
            if role in weights
        }
        row = model.moe_layers.index(layer)
        replicas, counts = self._tables(placement.experts[row])
        self.router = Router(
            torch.cat([plain[r] for r in ("router", "shared_gate") if r in plain]).to(build.dtype),
            spec.top_k,
            replicas,
            counts,
            turns_from=TURNS_FROM_TOKENS * spec.experts // (spec.top_k * placement.ranks),
            load=torch.zeros_like(counts) if build.counts_load else None,
            bias=plain["router_bias"].to(build.dtype) if spec.biased else None,
            groups=Groups(*spec.groups, plain["choice_bias"].float()) if spec.groups else None,
        )
        self.experts = self._read(placement.on_rank(row, self.exchange.rank))
        self.shared = None
        if spec.shared_width:
            self.shared = build.mlp([weights[role] for role in ExpertWeights._fields])

    def __call__(self, x: Rows, batch: Batch) -> tuple[Terms, ...]:
        """The block's output, which the next norm adds up."""
        if (weights := self.shared) is None:
            return self._routed(x, batch)[:1]
        (routed, gate), shared = self.ops.overlap(
            lambda: self._routed(x, batch), lambda: self.ops.mlp(x, weights)
        )
        return routed, Terms(shared[:, None], gate if gate.shape[1] else None)

    def prepare(self, live: np.ndarray, wanted: np.ndarray) -> Change:
        """Both are [slots] experts, over all ranks. It may run beside steps, on another stream."""
        shape = self.exchange.placement.ranks, -1
        old, new = (experts.reshape(shape)[self.exchange.rank] for experts in (live, wanted))
        slots = np.flatnonzero(old != new).tolist()
        weights = self._read(new[slots].tolist()) if slots else None
        return Change(self._tables(wanted), slots, weights)

    def apply(self, change: Change) -> None:
        """Between two steps, and the same two on every rank."""
        replicas, counts = change.tables
        self.router.replicas[:, : replicas.shape[1]] = replicas
        self.router.replica_counts.copy_(counts)
        if change.weights:
            self.ops.put_experts(self.experts, change.slots, change.weights)
            for held, arriving in zip(self.experts.biases, change.weights.biases, strict=True):
                for slot, bias in zip(change.slots, arriving, strict=True):
                    held[slot] = bias

    def _routed(self, x: Rows, batch: Batch) -> tuple[Terms, Tensor]:
        routes, gate = self.ops.route(x, self.router, batch)
        arrived, local_routes = self.exchange.dispatch(x, routes, batch)
        self.served = local_routes.slots
        results = self.ops.experts(arrived, local_routes, self.experts)
        return self.exchange.combine(results, batch), gate

    def _read(self, experts: Sequence[int]) -> Experts:
        model, matrix = self.build.architecture, self.build.weights.matrix
        name = model.layer_name(self.layer)
        mlps = (model.moe.expert(name, model.hidden_size, expert) for expert in experts)
        packed = self.ops.pack_experts(([*map(matrix, mlp)] for mlp in mlps), self.build.dtype)
        if model.moe.biased:
            weights = model.moe.weights(name, model.hidden_size)
            gate_up, down = (
                self.build.weights.tensor(weights[role])[list(experts)].to(self.build.dtype)
                for role in ("gate_up_bias", "down_bias")
            )
            halves = gate_up[:, 0::2], gate_up[:, 1::2]
            packed = packed._replace(biases=(torch.cat(halves, dim=1), down))
        return packed._replace(clamp=model.moe.clamp and Clamp(*model.moe.clamp))

    def _tables(self, experts: np.ndarray) -> list[Tensor]:
        tables = replica_tables(experts, self.exchange.placement.ranks)
        return [torch.from_numpy(table).to(self.build.device) for table in tables]
