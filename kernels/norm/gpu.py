from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from bringup.kernels.gemm.fp8 import empty_rows
from bringup.kernels.launch import await_inputs, launch
from bringup.kernels.linear import Rows
from bringup.kernels.norm import Norm
from bringup.kernels.terms import Terms
from bringup.kernels.tiles import GROUP, store_rows, sum_terms


def add_norm(residual: Tensor, branches: Sequence[Terms], norm: Norm) -> tuple[Tensor, Rows]:
    rows, hidden = residual.shape
    total, out = torch.empty_like(residual), empty_rows(rows, hidden, residual, norm.fp8_output)
    launch(
        _add_norm,
        (rows,),
        residual,
        tuple(branch.values for branch in branches),
        tuple(branch.weights for branch in branches),
        norm.weight,
        total,
        *out,
        norm.branch_scale,
        norm.eps,
        TERMS=tuple(branch.values.shape[1] for branch in branches),
        HIDDEN=hidden,
        GROUPS=triton.next_power_of_2(triton.cdiv(hidden, GROUP.value)),
        num_warps=8,
    )
    return total, out


@triton.jit
def _add_norm(
    Residual, Branches, Shares, Weight, Total, Out, Fp8, branch_scale, eps,
    TERMS: tl.constexpr, HIDDEN: tl.constexpr, GROUPS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    row, groups = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)
    at, live = row * HIDDEN + columns, columns < HIDDEN
    weight = tl.load(Weight + columns, live, 0.0)
    total = tl.load(Residual + at, live, 0.0).to(tl.float32)
    for i in tl.static_range(len(Branches)):
        total += sum_terms(Branches[i], Shares[i], row, columns, TERMS[i], HIDDEN) * branch_scale
    tl.store(Total + at, total, live)
    out = total * tl.rsqrt(tl.sum(total * total) / HIDDEN + eps) * weight
    starts = row * HIDDEN + groups[:, None] * GROUP
    store_rows(Out, Fp8, starts, out, live if Fp8 is None else groups[:, None] < HIDDEN // GROUP)
