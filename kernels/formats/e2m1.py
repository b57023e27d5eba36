"""The 4-bit float of NVFP4 and MXFP4: a sign bit, then an index into 0, 0.5, 1, 1.5, 2, 3, 4, 6."""

import torch
from torch import Tensor

LARGEST = 6.0
EXPONENT_BITS = 0x7F800000  # of an fp32


def encode(values: Tensor) -> Tensor:
    """fp32 [..., K] to uint8 [..., K / 2], low nibble first. Ties go to the even code."""
    size = values.abs()
    # The grid is three runs, with steps of 0.5, 1 and 2, and the lowest count is the right one.
    codes = size.round().add_(2)
    torch.minimum(codes, (size * 2).round_(), out=codes)
    torch.minimum(codes, size.mul_(0.5).round_().add_(4).clamp_(max=7), out=codes)
    pairs = codes.to(torch.uint8).add_(values < 0, alpha=8).view(torch.int16)
    return pairs.bitwise_or_(pairs >> 4).to(torch.uint8)


def decode(codes: Tensor) -> Tensor:
    """uint8 [..., K / 2] to fp32 [..., K]."""
    # Moved into the fields of an fp16, a code's bits are its value / 2^14.
    pairs = codes.int()
    pairs |= pairs << 12
    halves = (pairs & 0x00070007).bitwise_left_shift_(9)
    halves |= pairs.bitwise_and_(0x00080008).bitwise_left_shift_(12)
    return halves.view(torch.float16).float().mul_(2**14)
