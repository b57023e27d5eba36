import torch
from torch import Tensor

from bringup.kernels.batch import Batch
from bringup.kernels.linear import Rows
from bringup.kernels.linear.reference import linear
from bringup.kernels.route import Router, Routes


def route(x: Rows, router: Router, batch: Batch) -> tuple[Routes, Tensor]:
    """Weights are the softmax of the top k, and ties go to the lower id. Gates: [rows, 0 or 1]."""
    logits, gates = linear(x, router.project).tensor_split([len(router.replicas)], dim=1)
    scores, experts = (x[:, : router.top_k] for x in logits.sort(descending=True, stable=True))
    live = batch.slots[:, None] >= 0
    turns = torch.arange(len(logits), device=logits.device) * (batch.widest >= router.turns_from)
    slots = router.replicas[experts, turns[:, None] % router.replica_counts[experts]]
    if router.load is not None:
        router.load.index_add_(0, experts.flatten(), live.expand_as(experts).flatten().int())
    routes = Routes(torch.where(live, slots, -1), torch.where(live, scores.float().softmax(1), 0))
    return routes, gates.float().sigmoid()
