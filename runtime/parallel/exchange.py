"""Bringing tokens to the ranks that hold their experts, and the results back."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from bringup.kernels.batch import Batch
from bringup.kernels.linear import Rows
from bringup.kernels.route import Routes
from bringup.runtime.eplb.placement import Placement


class Exchange:
    """Every rank gets every token, and answers with the sum over its own slots.

    With a top-k of 8 or 10 and a few ranks, most tokens need every rank anyway. Messages are
    padded to the widest rank's batch, so nothing waits on the host and CUDA graphs can hold them.
    """

    def __init__(self, placement: Placement, rank: int = 0) -> None:
        self.placement, self.rank = placement, rank

    def local_experts(self, layer: int) -> list[int]:
        return self.placement.on_rank(layer, self.rank)

    def dispatch(self, x: Rows, routes: Routes, batch: Batch) -> tuple[Rows, Routes]:
        """All ranks' rows, with slots counted from this rank's first."""
        if self.placement.ranks == 1:
            return x, routes
        parts = (x.values, routes.slots + 1, routes.weights)  # so that zero padding means slot -1
        message = torch.cat([part.view(torch.uint8) for part in parts], dim=1)
        message = F.pad(message, (0, 0, 0, batch.widest - len(message)))
        gathered = message.new_empty(self.placement.ranks * batch.widest, message.shape[1])
        dist.all_gather(list(gathered.chunk(self.placement.ranks)), message)
        columns = gathered.split([part.shape[1] * part.itemsize for part in parts], dim=1)
        values, slots, weights = (
            column.clone(memory_format=torch.contiguous_format).view(part.dtype)
            for column, part in zip(columns, parts, strict=True)
        )
        return Rows(values), Routes(slots - 1 - self.rank * self.placement.slots_per_rank, weights)

    def combine(self, out: Tensor, batch: Batch) -> Tensor:
        """[ranks x widest, hidden] partial sums to this rank's [rows, hidden]."""
        if self.placement.ranks == 1:
            return out
        returned = torch.empty_like(out)
        dist.all_to_all_single(returned, out)
        return returned.unflatten(0, (self.placement.ranks, -1))[:, : len(batch.slots)].sum(0)
