"""Which expert each slot holds."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True, eq=False)
class Placement:
    experts: np.ndarray  # [layers, slots] logical expert ids; each rank has an equal run of slots
    ranks: int
    nodes: int = 1  # each an equal run of ranks. The planner keeps an expert's copies on one
    groups: int | None = None  # equal runs of experts, which it also keeps on one node each

    @classmethod
    def in_order(cls, layers: int, experts: int, ranks: int) -> "Placement":
        """No balancing. Where the ranks do not divide the experts, the first ones get a replica."""
        slots = -(-experts // ranks) * ranks
        return cls(np.tile(np.arange(slots) % experts, (layers, 1)), ranks)

    @property
    def slots_per_rank(self) -> int:
        return self.experts.shape[1] // self.ranks

    def on_rank(self, layer: int, rank: int) -> list[int]:
        return self.experts[layer].reshape(self.ranks, -1)[rank].tolist()

    def of_layers(self, layers: np.ndarray | list[int]) -> "Placement":
        return replace(self, experts=self.experts[layers])
