"""A whole model on one rank. Every family is this, built from its `Architecture`."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from bringup.kernels.batch import Batch
from bringup.kernels.linear import Rows
from bringup.runtime import beacon
from bringup.runtime.cache import Capacity
from bringup.runtime.config import Progress
from bringup.runtime.layers.block import Block, Stream
from bringup.runtime.layers.builder import Builder
from bringup.runtime.layers.moe import Moe

Caches = Sequence[Sequence[Tensor]]  # one a layer


class Embedding:
    def __init__(self, build: Builder) -> None:
        weight = build.architecture.outer_weights()["embedding"]
        self.table = build.weights.tensor(weight).to(build.dtype)
        self.scale = build.architecture.embedding_scale

    def __call__(self, tokens: Tensor) -> Stream:
        return Stream(self.table.index_select(0, tokens) * self.scale)


class Head:
    def __init__(self, build: Builder) -> None:
        model, self.ops = build.architecture, build.ops
        weights, self.scale = model.outer_weights(), model.logit_scale
        self.norm = build.norm(weights["norm"])
        self.weight = build.pack(weights["embedding" if model.tied_head else "head"])

    def states(self, stream: Stream) -> Tensor:
        return self.ops.add_norm(*stream, self.norm)[1].values

    def logits(self, states: Tensor) -> Tensor:
        logits = self.ops.linear(Rows(states), self.weight)
        return logits if self.scale == 1 else logits.mul_(self.scale)


class Model:
    def __init__(self, build: Builder, progress: Progress) -> None:
        self.architecture = model = build.architecture
        self.ops, self.device = build.ops, build.device
        self.slots = build.exchange.placement.slots_per_rank
        self.embedding, self._output = Embedding(build), Head(build)
        self.head = self._output.weight
        self.blocks: list[Block] = []
        for layer in range(model.layers):
            beacon.enter(f"loading layer {layer}")
            self.blocks.append(Block(layer, build))
            progress(layer + 1, model.layers)

    @property
    def moes(self) -> list[Moe]:
        return [block.moe for block in self.blocks if isinstance(block.moe, Moe)]

    @property
    def rounds_to(self) -> str | None:
        """The narrowest format that activations are rounded to, if any."""
        inputs = (w for b in self.blocks for w in (b.mixer.project_in, b.moe.experts.gate_up[0]))
        formats = {weight.input_format for weight in inputs}
        return next((format for format in ("nvfp4", "fp8") if format in formats), None)

    def thinned(self) -> tuple[Self, list[int]]:
        """With two layers of each kind, it launches the same kernels. Also gives their numbers."""
        seen, layers = Counter[object](), []
        for layer, spec in enumerate(self.architecture.mixers):
            seen[kind := (spec, type(self.blocks[layer].moe))] += 1
            if seen[kind] <= 2:
                layers.append(layer)
        thin = copy.copy(self)
        thin.blocks = [self.blocks[layer] for layer in layers]
        return thin, layers

    def allocate(self, capacity: Capacity, device: torch.device) -> Caches:
        return [block.mixer.allocate(capacity, device) for block in self.blocks]

    def __call__(self, tokens: Tensor, caches: Caches, batch: Batch) -> Tensor:
        """[rows] token ids to [rows, hidden] final states."""
        stream = self.embedding(tokens)
        for block, cache in zip(self.blocks, caches, strict=True):
            stream = block(stream, cache, batch)
        return self._output.states(stream)

    def logits(self, states: Tensor) -> Tensor:
        return self._output.logits(states)

    def active_slots(self) -> Tensor:
        """How many of this rank's slots got a token in the latest batch, summed over layers."""
        served = torch.stack([moe.served.flatten() for moe in self.moes])
        hit = served.new_zeros(len(served), self.slots + 2)  # the two ends catch other ranks' slots
        return hit.scatter_(1, served.clamp(-1, self.slots).long() + 1, 1)[:, 1:-1].sum()
