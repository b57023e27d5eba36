import torch
from torch import Tensor

from bringup.kernels.batch import Batch
from bringup.kernels.route import Router, Routes


def route(logits: Tensor, router: Router, batch: Batch) -> Routes:
    """logits: [rows, experts]. Weights are the softmax of the top k; ties go to the lower id."""
    scores, experts = (x[:, : router.top_k] for x in logits.sort(descending=True, stable=True))
    rows = torch.arange(len(logits), device=logits.device)[:, None]
    slots = router.replicas[experts, rows % router.replica_counts[experts]]
    return Routes(torch.where(batch.slots[:, None] >= 0, slots, -1), scores.float().softmax(1))
