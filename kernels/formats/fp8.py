"""E4M3 with one scale for each block of 128 x 128 weights, or each 128 activations of a token."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128
LARGEST = 448.0
NEGLIGIBLE = LARGEST * torch.finfo(torch.bfloat16).tiny  # below this, a block's scale underflows


@dataclass(frozen=True)
class Fp8:
    name: ClassVar[str] = "fp8"
    codes: Tensor  # [N, K] float8_e4m3fn
    scales: Tensor  # [ceil(N / 128), ceil(K / 128)]; they multiply

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    @classmethod
    def quantize(cls, weight: Tensor) -> "Fp8":
        blocks = _blocks(weight.float())
        largest = blocks.abs().amax((1, 3), keepdim=True)
        # Stored in bf16 as Qwen does, so the codes must come from the rounded scale.
        scales = torch.where(largest > NEGLIGIBLE, largest / LARGEST, 1).bfloat16()
        codes = (blocks / scales).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn)
        return cls(_matrix(codes, weight.shape), scales[:, 0, :, 0])

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        blocks = _blocks(_widen(self.codes)).mul_(self.scales[:, None, :, None].float())
        return _matrix(blocks.to(dtype), self.codes.shape)


def _widen(codes: Tensor) -> Tensor:
    """`codes.float()`, which on CPU goes one element at a time."""
    if codes.is_cpu:
        # Moved into the fields of an fp16, a code's bits are its value / 256. NaN alone is lost.
        halves = codes.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
        values = halves.view(torch.float16).float().mul_(256)
        if values.amax() <= LARGEST and values.amin() >= -LARGEST:
            return values
    return codes.float()


def _blocks(matrix: Tensor) -> Tensor:
    """[N, K] as [N / 128, 128, K / 128, 128], with partial blocks padded."""
    rows, columns = matrix.shape
    if rows % BLOCK or columns % BLOCK:
        matrix = F.pad(matrix, (0, -columns % BLOCK, 0, -rows % BLOCK))
    return matrix.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))


def _matrix(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.flatten(2).flatten(0, 1)[: shape[0], : shape[1]].contiguous()
