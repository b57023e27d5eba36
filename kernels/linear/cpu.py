"""bf16 weights in the layout of this CPU's best GEMM. Left row-major, a decode step triples."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_NATIVE_BF16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def prepare(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """[N, K] to the function `x @ weight.T`, which sums in fp32."""
    if _NATIVE_BF16:
        blocked = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        return lambda x: torch.ops.mkldnn._linear_pointwise(x, blocked, None, "none", [], "")
    if "fbgemm" in torch.backends.quantized.supported_engines:
        # FBGEMM widens fp16 as it goes. Scaled to fill that range, bf16 weights lose nothing.
        wide = weight.float()
        scale = 2.0 ** (math.frexp(wide.abs().max().item())[1] - 15)
        halves = torch.ops.quantized.linear_prepack_fp16(wide.div_(scale), None)
        multiply = torch.ops.quantized.linear_dynamic_fp16
        return lambda x: multiply(x.float(), halves).mul_(scale).bfloat16()
    return lambda x: F.linear(x.float(), weight.float()).bfloat16()
