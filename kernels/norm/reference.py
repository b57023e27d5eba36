from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bringup.kernels.linear import Rows
from bringup.kernels.norm import Norm
from bringup.kernels.terms import Terms


def add_norm(residual: Tensor, branches: Sequence[Terms], norm: Norm) -> tuple[Tensor, Rows]:
    """The new residual stream, and its normalised form. All are [rows, hidden]."""
    total = residual.to(torch.float32, copy=True)
    for branch in branches:
        total.add_(branch.total(), alpha=norm.branch_scale)
    return total.to(residual.dtype), Rows(rms_norm(total, norm).to(residual.dtype))


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """Over the last dimension, in fp32."""
    return F.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps)
