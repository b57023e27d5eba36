from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from bringup.kernels.gemm import fp8
from bringup.kernels.launch import await_inputs, launch
from bringup.kernels.linear import Rows
from bringup.kernels.norm import Norm
from bringup.kernels.tiles import GROUP, quantize


def add_norm(residual: Tensor, branches: Sequence[Tensor], norm: Norm) -> tuple[Tensor, Rows]:
    rows, hidden = residual.shape
    total, values = torch.empty_like(residual), torch.empty_like(residual)
    out = Rows(values, fp8.empty(rows, hidden, values) if norm.fp8_output else None)
    launch(
        _add_norm,
        (rows,),
        residual,
        tuple(branches),
        norm.weight,
        total,
        *out,
        norm.branch_scale,
        norm.eps,
        HIDDEN=hidden,
        GROUPS=triton.next_power_of_2(triton.cdiv(hidden, GROUP.value)),
        num_warps=8,
    )
    return total, out


@triton.jit
def _add_norm(
    Residual, branches, Weight, Total, Out, Fp8, branch_scale, eps,
    HIDDEN: tl.constexpr, GROUPS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    row, groups = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)
    at, live = row * HIDDEN + columns, columns < HIDDEN
    weight = tl.load(Weight + columns, live, 0.0)
    total = tl.load(Residual + at, live, 0.0).to(tl.float32)
    for i in tl.static_range(len(branches)):
        total += tl.load(branches[i] + at, live, 0.0).to(tl.float32) * branch_scale
    tl.store(Total + at, total, live)
    out = total * tl.rsqrt(tl.sum(total * total) / HIDDEN + eps) * weight
    out = out.to(Out.dtype.element_ty)
    tl.store(Out + at, out, live)
    if Fp8 is not None:
        codes, scales = quantize(out)
        tl.store(Fp8[0] + at, codes, live)
        tl.store(Fp8[1] + row * (HIDDEN // GROUP) + groups, scales, groups < HIDDEN // GROUP)
