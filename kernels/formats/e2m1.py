"""The 4-bit float of NVFP4 and MXFP4: a sign bit, then an index into 0, 0.5, 1, 1.5, 2, 3, 4, 6."""

import torch
from torch import Tensor

LARGEST = 6.0
EXPONENT_BITS = 0x7F800000  # of an fp32


def encode(values: Tensor) -> Tensor:
    """fp32 [..., K] to uint8 [..., K / 2], low nibble first. Ties go to the even code."""
    sizes = values.abs()
    # The grid is three runs, with steps of 1, 0.5 and 2, and the lowest count is the right one.
    codes = sizes.round().add_(2)
    codes.clamp_(max=sizes.mul(2).round_())
    codes.clamp_(max=sizes.mul_(0.5).round_().add_(4).clamp_(max=7))
    codes.add_(torch.lt(values, 0, out=sizes), alpha=8)
    pairs = codes.short().view(torch.int32)
    return pairs.bitwise_or_(pairs >> 12).to(torch.uint8)


def decode(codes: Tensor) -> Tensor:
    """uint8 [..., K / 2] to fp32 [..., K]."""
    # Moved into the fields of an fp16, a code's bits are its value / 2^14.
    pairs = codes.int()
    pairs |= pairs << 12
    halves = (pairs & 0x00070007).bitwise_left_shift_(9)
    halves |= pairs.bitwise_and_(0x00080008).bitwise_left_shift_(12)
    return halves.view(torch.float16).float().mul_(2**14)


def nearest(sizes: Tensor) -> Tensor:
    """`decode(encode(sizes))` for fp32 that is not negative, in fewer passes."""
    # Adding 2^22 times a value's leading power of two pushes out all but one bit of mantissa.
    leading = (sizes.view(torch.int32) & EXPONENT_BITS).view(torch.float32).clamp_(min=1)
    return sizes.add(leading, alpha=2**22).sub_(leading, alpha=2**22).clamp_(max=LARGEST)


def block_maxima(blocks: Tensor) -> Tensor:
    """The largest magnitudes of fp32 [..., block], as [..., 1]."""
    # Magnitudes order as their bits do, and a CPU compares those several times faster.
    return blocks.abs().view(torch.int32).amax(-1, keepdim=True).view(torch.float32)
