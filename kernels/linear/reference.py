from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bringup.kernels.formats import Matrix, fp8
from bringup.kernels.linear import SMALLEST_RANGE, Packed, Rows, common_format, cpu
from bringup.kernels.terms import Terms

Linear = Callable[[Rows, Packed], Tensor]


def pack(parts: Sequence[Matrix], dtype: torch.dtype) -> Packed:
    """Matrices that read the same input, as one. They are held dequantised."""
    values = torch.cat([part.dequantize(dtype) for part in parts])
    fp8_input = common_format(parts) == "fp8" and dtype != torch.float32
    if values.is_cpu and dtype == torch.bfloat16:
        return Packed(values.to("meta"), (), fp8_input, cpu.prepare(values))
    return Packed(values, (), fp8_input)


def linear(x: Rows, weight: Packed) -> Tensor:
    """[rows, K] to [rows, N]."""
    return multiply(round_input(x.values, weight), weight)


def linear_terms(x: Rows, weight: Packed, linear: Linear = linear) -> Terms:
    """The same product, for the residual stream."""
    return Terms(linear(x, weight)[:, None])


def round_input(x: Tensor, weight: Packed) -> Tensor:
    """What an FP8 GEMM sees of `x`: E4M3, with a scale for each 128 channels of a row."""
    if not weight.fp8_input:
        return x
    width = x.shape[1]
    groups = F.pad(x, (0, -width % fp8.BLOCK)).float().unflatten(1, (-1, fp8.BLOCK))
    scales = groups.abs().amax(2, keepdim=True).clamp_(min=SMALLEST_RANGE) / fp8.LARGEST
    groups /= scales
    # Adding 2^20 times a value's leading power of two pushes out all but three bits of mantissa.
    # It equals a cast to E4M3 and back, which is several times slower on a CPU.
    leading = (groups.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=2**-6)
    leading *= 1.5 * 2**20
    return groups.add_(leading).sub_(leading).mul_(scales).flatten(1)[:, :width].to(x.dtype)


def multiply(x: Tensor, weight: Packed) -> Tensor:
    if weight.product is None:
        return F.linear(x, weight.values, weight.bias)
    return weight.product(x) if weight.bias is None else weight.product(x).add_(weight.bias)
