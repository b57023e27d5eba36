"""Where a model's weights come from: a checkpoint, or a seed."""

import zlib
from typing import Protocol

import torch
from torch import Tensor

from bringup.kernels.formats import FORMATS, Matrix
from bringup.runtime.architecture import Architecture, Weight
from bringup.runtime.checkpoint.layouts import LAYOUTS, format_of
from bringup.runtime.checkpoint.reader import Checkpoint
from bringup.runtime.config import ModelSource, RandomWeights

# Random blocks add much the same vector to every token. At full strength that soon drowns the
# embedding, and all tokens pick the same few experts, which would flatter any benchmark.
_BLOCK_OUTPUT_GAIN = 0.1


class Weights(Protocol):
    def tensor(self, weight: Weight) -> Tensor: ...

    def matrix(self, weight: Weight) -> Matrix: ...


def open_weights(model: ModelSource, device: torch.device) -> Weights:
    if isinstance(model.weights, RandomWeights):
        return _Seeded(model.weights, model.architecture, device)
    return Checkpoint(model.weights, device)


class _Seeded:
    """Each weight depends on the seed and its own name alone, so every rank agrees on it."""

    def __init__(self, recipe: RandomWeights, model: Architecture, device: torch.device) -> None:
        self._recipe = recipe
        self._hidden_size = model.hidden_size
        self._router = f".{model.moe.names.router}"
        self._generator = torch.Generator(device)

    def tensor(self, weight: Weight) -> Tensor:
        self._generator.manual_seed(self._seed(weight.name))
        values = torch.empty(weight.shape, dtype=torch.bfloat16, device=self._generator.device)
        values.normal_(*self._moments(weight), generator=self._generator)
        if self._recipe.routing_skew and weight.name.endswith(self._router):
            values *= self._gains(weight).to(values.device)
        return values

    def matrix(self, weight: Weight) -> Matrix:
        layout = LAYOUTS[format_of(weight, self._recipe.formats)]
        return FORMATS[layout.held_as].quantize(self.tensor(weight))

    def _seed(self, name: str) -> int:
        return zlib.crc32(f"{self._recipe.seed} {name}".encode())

    def _gains(self, router: Weight) -> Tensor:
        """[experts, 1]. An expert whose logit varies more is among the best more often."""
        on_cpu = torch.Generator().manual_seed(self._seed(f"{router.name} gains"))
        normal = torch.randn(router.shape[0], 1, generator=on_cpu, device="cpu")
        return (self._recipe.routing_skew * normal).exp()

    def _moments(self, weight: Weight) -> tuple[float, float]:
        if weight.kind == "norm":
            return 0.5, 0.02  # usable whether or not the family adds 1 to it
        if weight.kind == "bias":
            return 0.0, 0.02  # larger ones would steer every token to the same experts
        if weight.kind == "embedding":
            return 0.0, 1.0
        ends_block = len(weight.shape) == 2 and weight.shape[0] == self._hidden_size
        return 0.0, weight.shape[-1] ** -0.5 * (_BLOCK_OUTPUT_GAIN if ends_block else 1)
