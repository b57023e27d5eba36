"""E2M1 with an E4M3 scale for each 16 weights of a row, and an fp32 scale for the matrix."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from bringup.kernels.formats import e2m1, fp8

BLOCK = 16
LARGEST = e2m1.LARGEST * fp8.LARGEST  # of a code times its block's scale
# The E4M3 codes to try, around the max rule's. They span a factor of two, as E2M1's pattern does.
SEARCHED = (-2, 7)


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
    def quantize(
        cls, weight: Tensor, tensor_scale: Tensor | None = None, by_error: bool = False
    ) -> "Nvfp4":
        """Maps each block's largest weight to 6, or picks the scale that loses least."""
        blocks = weight.float().unflatten(1, (-1, BLOCK))
        largest = e2m1.block_maxima(blocks)
        if tensor_scale is None:
            tensor_scale = fp8.tensor_scale(largest.amax(), LARGEST)
        scales = _max_rule(largest, tensor_scale)
        if by_error:
            scales = _least_error(blocks, scales, tensor_scale)
        codes = e2m1.encode((blocks / (fp8.widen(scales) * tensor_scale)).flatten(1))
        return cls(codes, scales[:, :, 0], tensor_scale)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        blocks = e2m1.decode(self.codes).unflatten(1, (-1, BLOCK))
        steps = fp8.widen(self.scales) * self.tensor_scale
        return blocks.mul_(steps[:, :, None]).flatten(1).to(dtype)


def _max_rule(largest: Tensor, tensor_scale: Tensor) -> Tensor:
    scales = (largest / (e2m1.LARGEST * tensor_scale)).masked_fill_(largest == 0, 1)
    return scales.clamp_(fp8.SMALLEST, fp8.LARGEST).to(torch.float8_e4m3fn)


def _least_error(blocks: Tensor, scales: Tensor, tensor_scale: Tensor) -> Tensor:
    # [16, blocks], so that a block's sum runs across vectors rather than within one.
    sizes = blocks.flatten(0, 1).T.contiguous().abs().div_(tensor_scale)
    offsets = torch.arange(*SEARCHED, dtype=torch.int16, device=blocks.device)
    codes = (scales.view(torch.uint8).flatten() + offsets[:, None]).clamp_(1, 0x7E).byte()
    candidates = fp8.widen(codes.view(torch.float8_e4m3fn))  # [9, blocks]
    errors = []
    for candidate in candidates:
        scaled = sizes / candidate
        errors.append(e2m1.nearest(scaled).sub_(scaled).square_().sum(0))
    best = torch.stack(errors).mul_(candidates.square_()).min(0, keepdim=True).indices
    return codes.gather(0, best).view(torch.float8_e4m3fn).view_as(scales)
