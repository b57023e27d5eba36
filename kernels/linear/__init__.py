"""Dense projections."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from bringup.kernels.formats import Matrix

SMALLEST_RANGE = 1e-10  # keeps the FP8 scale of all-zero activations above zero


class Rows(NamedTuple):
    """Activations, with their FP8 form if the op that made them has it at hand."""

    values: Tensor  # [rows, K]
    fp8: tuple[Tensor, ...] | None = None  # [rows, K] codes and [rows, K / 128] fp32 scales


class Packed(NamedTuple):
    """A weight, laid out for the op table that packed it."""

    values: Tensor  # [N, K], or tiles for a Triton GEMM
    scales: tuple[Tensor, ...]  # of tiles that hold codes
    fp8_input: bool  # whether activations are rounded to FP8 on the way in
    product: Callable[[Tensor], Tensor] | None = None  # if a library holds the values in our place
    stored_scale: tuple[str, Tensor] | None = None  # a format and tensor scale for activations
    bias: Tensor | None = None  # [N]
    outputs: int | None = None  # N, which the last tiles may reach past

    @property
    def input_format(self) -> str | None:
        if self.stored_scale:
            return self.stored_scale[0]
        return "fp8" if self.fp8_input else None


def common_format(parts: Sequence[Matrix]) -> str:
    """Matrices that run as one and differ in format are held in 16 bits."""
    names = {part.name for part in parts}
    return names.pop() if len(names) == 1 else "bf16"
