"""Which expert each slot holds."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Placement:
    experts: np.ndarray  # [layers, slots] logical expert ids; each rank has an equal run of slots
    ranks: int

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
