"""The table of ops for a GPU."""

from functools import cache, partial
from typing import Any

import torch

from bringup.kernels.attention.gpu import attention
from bringup.kernels.delta_net.gpu import delta_net
from bringup.kernels.experts.gpu import experts, mlp, pack_experts, put_experts
from bringup.kernels.linear.gpu import linear, linear_terms, pack
from bringup.kernels.norm.gpu import add_norm
from bringup.kernels.ops import Branch, Ops
from bringup.kernels.route.gpu import route
from bringup.kernels.sample.gpu import sample
from bringup.kernels.table import Table


def gpu_ops(table: Table) -> Ops:
    return Ops(
        "triton",
        pack=pack,
        pack_experts=pack_experts,
        put_experts=put_experts,
        linear=partial(linear, table=table),
        linear_terms=partial(linear_terms, table=table),
        add_norm=add_norm,
        attention=attention,
        delta_net=partial(delta_net, table=table),
        route=route,
        experts=partial(experts, table=table),
        mlp=partial(mlp, table=table),
        sample=sample,
        overlap=overlap,
    )


def overlap(large: Branch, small: Branch) -> tuple[Any, Any]:
    """In a CUDA graph, `small` runs beside `large`. Outside one, a fork costs too much."""
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return large(), small()
    main, side = torch.cuda.current_stream(), _side_stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        beside = small()
    result = large()
    main.wait_stream(side)
    return result, beside


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
