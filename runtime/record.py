"""Measures expert load and activation ranges, holding one layer of the model at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bringup.kernels.formats import Matrix
from bringup.kernels.linear import Packed, Rows
from bringup.kernels.ops import REFERENCE, references_with
from bringup.runtime.architecture import Weight
from bringup.runtime.config import ModelSource, Progress
from bringup.runtime.eplb.placement import Placement
from bringup.runtime.layers.block import Block
from bringup.runtime.layers.builder import Builder
from bringup.runtime.layers.moe import Moe
from bringup.runtime.model import Embedding
from bringup.runtime.parallel.exchange import Exchange
from bringup.runtime.walk import Walk
from bringup.runtime.weights import Weights, open_weights


@dataclass(frozen=True)
class Recording:
    halves: np.ndarray  # [2, layers, experts] tokens routed to each, of even and of odd prompts
    ranges: dict[str, float]  # by weight name, the largest absolute input; none if never routed

    @property
    def load(self) -> np.ndarray:
        """[layers, experts]"""
        return self.halves.sum(0)


@torch.inference_mode()
def record(
    model: ModelSource, prompts: list[list[int]], device: str, progress: Progress
) -> Recording:
    sizes, on = model.architecture, torch.device(device)
    observer = _Observer(open_weights(model, on))
    build = Builder(
        sizes,
        observer,
        observer.ops,
        Exchange(Placement.in_order(sizes.layers, sizes.moe.experts, ranks=1)),
        on,
        torch.bfloat16,
        max(map(len, prompts)),
    )
    walk, embedding = Walk(build, prompts), Embedding(build)
    streams = [embedding(step.tokens) for step in walk.steps]
    halves = np.zeros((2, sizes.layers, sizes.moe.experts), np.int64)
    for layer in range(sizes.layers):
        block = Block(layer, build)
        cache = walk.cache(block)
        for index, step in enumerate(walk.steps):
            streams[index] = block(streams[index], cache, step.batch)
            if isinstance(block.moe, Moe):
                served = block.moe.served.cpu().numpy()  # [rows, top_k]
                np.add.at(halves[:, layer], (step.prompts[:, None] % 2, served), 1)
        del block, cache
        progress(layer + 1, sizes.layers)
    return Recording(halves, observer.ranges())


class _Observer:
    """Weights and reference ops that note the largest input of each matrix, by its name."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._names: dict[int, list[str]] = {}  # by the id of a matrix, or of several packed as one
        self._largest: dict[str, Tensor] = {}
        self.ops = references_with(self._pack, self._linear)

    def tensor(self, weight: Weight) -> Tensor:
        return self._weights.tensor(weight)

    def matrix(self, weight: Weight) -> Matrix:
        matrix = self._weights.matrix(weight)
        self._names[id(matrix)] = [weight.name]
        return matrix

    def ranges(self) -> dict[str, float]:
        return dict(
            zip(self._largest, torch.stack([*self._largest.values()]).tolist(), strict=True)
        )

    def _pack(self, parts: Sequence[Matrix], dtype: torch.dtype) -> Packed:
        packed = REFERENCE.pack(parts, dtype)
        names = [name for part in parts for name in self._names[id(part)]]
        self._names[id(packed.values)] = names
        return packed

    def _linear(self, x: Rows, weight: Packed) -> Tensor:
        largest = x.values.abs().amax()
        for name in self._names[id(weight.values)]:
            self._largest[name] = largest.maximum(self._largest.get(name, largest))
        return REFERENCE.linear(x, weight)
