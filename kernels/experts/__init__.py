"""The weighted sum of each token's SwiGLU experts, over the slots that this rank holds."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from bringup.kernels.formats import Matrix
from bringup.kernels.linear import Packed

Mlp = Sequence[Matrix]  # gate, up and down


class Clamp(NamedTuple):
    """SwiGLU as `(up + 1) * gate * sigmoid(alpha * gate)`, with gate and |up| cut at the limit."""

    alpha: float
    limit: float


class Experts(NamedTuple):
    """The references keep one entry a slot. Triton keeps one entry, one slot below another."""

    gate_up: list[Packed]  # [2 x width, hidden]
    down: list[Packed]  # [hidden, width]
    biases: tuple[Tensor, ...] = ()  # if any: [slots, 2 x width], and [slots, hidden]
    clamp: Clamp | None = None

    @property
    def matrices(self) -> tuple[list[Packed], list[Packed]]:
        return self.gate_up, self.down
