"""E2M1 with a power of two for each 32 weights of a row."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from bringup.kernels.formats import e2m1

BLOCK = 32


@dataclass(frozen=True)
class Mxfp4:
    name: ClassVar[str] = "mxfp4"
    codes: Tensor  # [N, K / 2] uint8, low nibble first
    scales: Tensor  # [N, K / 32] uint8, E8M0: the scale is 2 ** (byte - 127)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.codes), 2 * self.codes.shape[1]

    @classmethod
    def quantize(cls, weight: Tensor) -> "Mxfp4":
        blocks = weight.float().unflatten(1, (-1, BLOCK))
        # A block's largest weight lands in [3.5, 7), which loses less than OCP's [4, 8).
        exponents = (e2m1.block_maxima(blocks).view(torch.int32) + (1 << 21)) >> 23
        scales = exponents.sub_(2).clamp_(min=0).to(torch.uint8)
        return cls(e2m1.encode((blocks / _powers(scales)).flatten(1)), scales[:, :, 0])

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        blocks = e2m1.decode(self.codes).unflatten(1, (-1, BLOCK))
        return blocks.mul_(_powers(self.scales)[:, :, None]).flatten(1).to(dtype)


def _powers(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e8m0fnu).float()
