"""Bringing tokens to the ranks that hold their experts, and the results back."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from bringup.kernels.batch import Batch
from bringup.kernels.linear import Rows
from bringup.kernels.route import Routes
from bringup.kernels.terms import Terms
from bringup.runtime import beacon
from bringup.runtime.eplb.placement import Placement


class Exchange:
    """On collectives: every rank gets every token, and answers with the sum over its own slots.

    With a top-k of 8 or 10 and a few ranks, most tokens need every rank anyway. Messages are
    padded to the widest rank's batch, so nothing waits on the host and CUDA graphs can hold them.
    """

    name = "collectives"

    def __init__(self, placement: Placement, rank: int = 0) -> None:
        self.placement, self.rank = placement, rank  # the placement that the engine starts with

    def dispatch(self, x: Rows, routes: Routes, batch: Batch) -> tuple[Rows, Routes]:
        """All ranks' rows, with slots counted from this rank's first."""
        beacon.enter("dispatch")
        ranks, own = self.placement.ranks, self.placement.slots_per_rank
        if ranks == 1:
            return x, routes
        parts = (x.values, routes.slots + 1, routes.weights)  # so that zero padding means slot -1
        message = torch.cat([part.view(torch.uint8) for part in parts], dim=1)
        message = F.pad(message, (0, 0, 0, batch.widest - len(message)))
        gathered = message.new_empty(ranks * batch.widest, message.shape[1])
        dist.all_gather(list(gathered.chunk(ranks)), message)
        columns = gathered.split([part.shape[1] * part.itemsize for part in parts], dim=1)
        values, slots, weights = (
            column.clone(memory_format=torch.contiguous_format).view(part.dtype)
            for column, part in zip(columns, parts, strict=True)
        )
        slots -= 1 + self.rank * own
        foreign = (slots < 0) | (slots >= own)
        slots, weights = slots.masked_fill_(foreign, -1), weights.masked_fill_(foreign, 0)
        return Rows(values), Routes(slots, weights, ranks)

    def combine(self, results: Terms, batch: Batch) -> Terms:
        """The results for all dispatched rows, to those for this rank's rows."""
        beacon.enter("combine")
        if self.placement.ranks == 1:
            return results
        sums = results.total().to(results.values.dtype)
        returned = torch.empty_like(sums)
        dist.all_to_all_single(returned, sums)
        by_rank = returned.unflatten(0, (self.placement.ranks, -1))[:, : len(batch.slots)]
        return Terms(by_rank.transpose(0, 1).contiguous())

    def check(self) -> None:
        """Raises if a wait on the device has given up."""
