"""E2M1 with an E4M3 scale for each 16 weights of a row, and an fp32 scale for the matrix."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from bringup.kernels.formats import e2m1, fp8

BLOCK = 16
LARGEST = e2m1.LARGEST * fp8.LARGEST  # of a code times its block's scale


@dataclass(frozen=True)
class Nvfp4:
    name: ClassVar[str] = "nvfp4"
    codes: Tensor  # [N, K / 2] uint8, low nibble first
    scales: Tensor  # [N, K / 16] float8_e4m3fn
    tensor_scale: Tensor  # [] fp32; it multiplies
    input_scale: Tensor | None = None  # [] fp32, the tensor scale of 4-bit activations

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.codes), 2 * self.codes.shape[1]

    @classmethod
    def quantize(cls, weight: Tensor) -> "Nvfp4":
        blocks = weight.float().unflatten(1, (-1, BLOCK))
        largest = blocks.abs().amax(2, keepdim=True)
        tensor_scale = (largest.amax() / LARGEST).clamp_(min=2**-100)
        scales = (largest / (e2m1.LARGEST * tensor_scale)).masked_fill_(largest == 0, 1)
        scales = scales.clamp_(2**-9, fp8.LARGEST).to(torch.float8_e4m3fn)
        codes = e2m1.encode((blocks / (scales.float() * tensor_scale)).flatten(1))
        return cls(codes, scales[:, :, 0], tensor_scale)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        blocks = e2m1.decode(self.codes).unflatten(1, (-1, BLOCK))
        return blocks.mul_(self.scales.float()[:, :, None] * self.tensor_scale).flatten(1).to(dtype)
