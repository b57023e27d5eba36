"""The weighted sum of each token's SwiGLU experts, over the slots that this rank holds."""

from collections.abc import Sequence
from typing import NamedTuple

from bringup.kernels.formats import Matrix
from bringup.kernels.linear import Packed

Mlp = Sequence[Matrix]  # gate, up and down


class Experts(NamedTuple):
    """The references keep one entry a slot. Triton keeps one entry, one slot below another."""

    gate_up: list[Packed]  # [2 x width, hidden]
    down: list[Packed]  # [hidden, width]
