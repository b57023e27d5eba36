"""The routed experts, and the shared one."""

import numpy as np
import torch
from torch import Tensor

from bringup.kernels.batch import Batch
from bringup.kernels.linear import Rows
from bringup.kernels.route import Router, Routes
from bringup.runtime.architecture import ExpertWeights
from bringup.runtime.layers.builder import Builder


class Moe:
    served: Tensor  # [rows, top_k] the local slots that the latest batch asked for

    def __init__(self, layer: int, build: Builder) -> None:
        model, exchange = build.architecture, build.exchange
        spec, name, hidden = model.moe, model.layer_name(layer), model.hidden_size
        weights = spec.weights(name, hidden)
        self.ops, self.exchange = build.ops, exchange
        self.project_router = build.pack(weights["router"])
        self.router = make_router(exchange.placement.experts[layer], spec.top_k, build.device)
        local = (spec.expert(name, hidden, e) for e in exchange.local_experts(layer))
        self.experts = self.ops.pack_experts(
            ([build.weights.matrix(part) for part in mlp] for mlp in local), build.dtype
        )
        self.shared = None
        if spec.shared_width:
            mlp = [build.weights.matrix(weights[role]) for role in ExpertWeights._fields]
            self.shared = self.ops.pack_experts([mlp], build.dtype)
            self.project_shared_gate = build.pack(weights["shared_gate"])

    def __call__(self, x: Rows, batch: Batch) -> tuple[Tensor, ...]:
        """The terms of the block's output, which the next norm adds up."""
        if self.shared is None:
            return (self._routed(x, batch),)
        return self.ops.overlap(lambda: self._routed(x, batch), lambda: self._shared(x))

    def _routed(self, x: Rows, batch: Batch) -> Tensor:
        routes = self.ops.route(self.ops.linear(x, self.project_router), self.router, batch)
        arrived, local_routes = self.exchange.dispatch(x, routes, batch)
        self.served = local_routes.slots
        return self.exchange.combine(self.ops.experts(arrived, local_routes, self.experts), batch)

    def _shared(self, x: Rows) -> Tensor:
        assert self.shared is not None
        gate = self.ops.linear(x, self.project_shared_gate).float().sigmoid()
        routes = Routes(torch.zeros_like(gate, dtype=torch.int32), gate)
        return self.ops.experts(x, routes, self.shared)


def make_router(experts: np.ndarray, top_k: int, device: torch.device) -> Router:
    """experts: [slots] the expert in each slot, over all ranks."""
    counts = np.bincount(experts)
    by_expert = np.argsort(experts, kind="stable")
    turns = np.arange(counts.max()) % counts[:, None]
    replicas = by_expert[(counts.cumsum() - counts)[:, None] + turns]
    return Router(
        top_k, *(torch.tensor(x, dtype=torch.int32, device=device) for x in (replicas, counts))
    )
