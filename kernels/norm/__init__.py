"""Adding a block's output to the residual stream, and normalising it for the next block."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # [size] fp32, with the family's offset added
    eps: float
    branch_scale: float = 1.0  # multiplies what is added to the residual stream
    fp8_output: bool = False  # whether its reader wants FP8, which is cheap to make here
