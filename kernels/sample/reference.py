import torch
from torch import Tensor

from bringup.kernels.sample import Draws


def sample(logits: Tensor, draws: Draws) -> Tensor:
    """[rows, vocabulary] to [rows] int32 token ids."""
    settings = zip(logits.float(), *(column.tolist() for column in draws), strict=True)
    return logits.new_tensor([_draw(*row) for row in settings], dtype=torch.int32)


def _draw(logits: Tensor, temperature: float, top_k: int, top_p: float, uniform: float) -> int:
    if top_k == 1 and uniform == 0:
        return int(logits.argmax())
    odds = ((logits.double() - logits.max()) / temperature).exp()
    if top_k < len(odds):
        odds[logits < logits.topk(top_k).values[-1]] = 0
    if top_p < 1:
        ranked = odds[odds > 0].sort(descending=True).values
        mass = ranked.cumsum(0)
        odds[odds < ranked[torch.searchsorted(mass, top_p * mass[-1])]] = 0
    mass = odds.cumsum(0)
    return int(torch.searchsorted(mass, uniform * mass[-1], right=True))
