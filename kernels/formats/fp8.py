"""E4M3 with one scale for each block of 128 x 128 weights, or each 128 activations of a token."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128
LARGEST = 448.0


@dataclass(frozen=True)
class Fp8:
    name: ClassVar[str] = "fp8"
    codes: Tensor  # [N, K] float8_e4m3fn
    scales: Tensor  # [ceil(N / 128), ceil(K / 128)]; they multiply

    @classmethod
    def quantize(cls, weight: Tensor) -> "Fp8":
        blocks = _blocks(weight.float())
        largest = blocks.abs().amax((1, 3), keepdim=True)
        # Stored in bf16 as Qwen does, so the codes must come from the rounded scale.
        scales = torch.where(largest > 0, largest / LARGEST, 1).bfloat16()
        codes = (blocks / scales).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn)
        return cls(_matrix(codes, weight.shape), scales[:, 0, :, 0])

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        blocks = _blocks(self.codes.float()) * self.scales[:, None, :, None]
        return _matrix(blocks.to(dtype), self.codes.shape)


def _blocks(matrix: Tensor) -> Tensor:
    """[N, K] as [N / 128, 128, K / 128, 128], with partial blocks padded."""
    rows, columns = matrix.shape
    if rows % BLOCK or columns % BLOCK:
        matrix = F.pad(matrix, (0, -columns % BLOCK, 0, -rows % BLOCK))
    return matrix.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))


def _matrix(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.flatten(2).flatten(0, 1)[: shape[0], : shape[1]].contiguous()
