import torch
import torch.nn.functional as F
from torch import Tensor

from bringup.kernels.batch import Batch
from bringup.kernels.linear import Rows
from bringup.kernels.route import Groups, Router, Routes


def route(x: Rows, router: Router, batch: Batch) -> tuple[Routes, Tensor]:
    """Ties go to the lower id. Gates: [rows, 0 or 1]."""
    outputs = F.linear(x.values.float(), router.weight.float())
    logits, gates = outputs.tensor_split([len(router.replicas)], dim=1)
    if router.bias is not None:
        logits = logits + router.bias
    if groups := router.groups:
        scores = logits.sigmoid()
        experts = _best(_in_best_groups(scores + groups.choice_bias, groups), router.top_k)
        weights = F.normalize(scores.gather(1, experts), p=1, eps=1e-20) * groups.scale
    else:
        logits = logits.to(x.values.dtype)  # as the output of any other projection is
        experts = _best(logits, router.top_k)
        weights = logits.gather(1, experts).float().softmax(1)
    live = batch.slots[:, None] >= 0
    turns = torch.arange(len(logits), device=logits.device) * (batch.widest >= router.turns_from)
    slots = router.replicas[experts, turns[:, None] % router.replica_counts[experts]]
    if router.load is not None:
        router.load.index_add_(0, experts.flatten(), live.expand_as(experts).flatten().int())
    routes = Routes(torch.where(live, slots, -1), torch.where(live, weights, 0))
    return routes, gates.to(x.values.dtype).float().sigmoid()


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(descending=True, stable=True)[:, :count]


def _in_best_groups(scores: Tensor, groups: Groups) -> Tensor:
    """[rows, experts], with -inf in the other groups."""
    by_group = scores.unflatten(1, (groups.total, -1))
    sums = by_group.topk(2).values.sum(2)
    kept = torch.zeros_like(sums, dtype=torch.bool).scatter_(1, _best(sums, groups.kept), True)
    return by_group.where(kept[:, :, None], -torch.inf).flatten(1)
