"""Dense projections."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from bringup.kernels.formats import Matrix

SMALLEST_RANGE = 1e-10  # keeps the FP8 scale of all-zero activations above zero


class Rows(NamedTuple):
    """Activations, with their FP8 form if the op that made them has it at hand."""

    values: Tensor  # [rows, K]
    codes: Tensor | None = None  # [rows, K] float8_e4m3fn
    scales: Tensor | None = None  # [rows, K / 128] fp32


class Packed(NamedTuple):
    """A weight, laid out for the op table that packed it."""

    values: Tensor  # [..., N, K]
    scales: Tensor | None  # [..., N / 128, K / 128] fp32, if `values` are FP8 codes
    fp8_input: bool  # whether activations are rounded to FP8 on the way in
    stored_scale: tuple[str, Tensor] | None = None  # or to this format, with this tensor scale

    @property
    def input_format(self) -> str | None:
        if self.stored_scale:
            return self.stored_scale[0]
        return "fp8" if self.fp8_input else None


def common_format(parts: Sequence[Matrix]) -> str:
    """Matrices that run as one and differ in format are held in 16 bits."""
    names = {part.name for part in parts}
    return names.pop() if len(names) == 1 else "bf16"
