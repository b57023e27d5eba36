"""E4M3 with one scale for each block of 128 x 128 weights, or each 128 activations of a token."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128
SMALLEST, LARGEST = 2**-9, 448.0
NEGLIGIBLE = LARGEST * torch.finfo(torch.bfloat16).tiny  # below this, a block's scale underflows


@dataclass(frozen=True)
class Fp8:
    name: ClassVar[str] = "fp8"
    codes: Tensor  # [N, K] float8_e4m3fn
    scales: Tensor  # [ceil(N / 128), ceil(K / 128)]; they multiply
    input_scale: Tensor | None = None  # [] fp32, if activations were calibrated for one scale

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    @classmethod
    def quantize(cls, weight: Tensor) -> "Fp8":
        blocks = _blocks(weight.float())
        largest = blocks.abs().amax((1, 3), keepdim=True)
        # Stored in bf16 as Qwen does, so the codes must come from the rounded scale.
        scales = torch.where(largest > NEGLIGIBLE, _divide(largest, LARGEST), 1).bfloat16()
        return cls(_matrix(encode(blocks, scales), weight.shape), scales[:, 0, :, 0])

    @classmethod
    def with_one_scale(
        cls, codes: Tensor, scale: Tensor, input_scale: Tensor | None = None
    ) -> "Fp8":
        grid = [-(-size // BLOCK) for size in codes.shape]
        return cls(codes, scale.expand(grid).contiguous(), input_scale)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        blocks = _blocks(widen(self.codes)).mul_(self.scales[:, None, :, None].float())
        return _matrix(blocks.to(dtype), self.codes.shape)


def encode(values: Tensor, scales: Tensor) -> Tensor:
    return (values.float() / scales).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn)


def tensor_scale(largest: Tensor, top: float) -> Tensor:
    """The fp32 scale that maps `largest` to `top`. It is positive even for a matrix of zeros."""
    return _divide(largest.float(), top).clamp_(min=2**-100)


def _divide(values: Tensor, number: float) -> Tensor:
    # Given a plain number, CUDA multiplies by its reciprocal, which can differ in the last bit.
    return values / values.new_full((), number)


def widen(codes: Tensor) -> Tensor:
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
