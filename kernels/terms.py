"""A sum that is left for its reader to add up, which saves a launch and a trip to memory."""

from typing import NamedTuple

import torch
from torch import Tensor


class Terms(NamedTuple):
    values: Tensor  # [rows, terms, hidden]; a term of weight 0 may hold anything, even NaN
    weights: Tensor | None = None  # [rows, terms] fp32

    def total(self) -> Tensor:
        """[rows, hidden] fp32."""
        values = self.values.float()
        if self.weights is not None:
            weights = self.weights[:, :, None]
            values = torch.where(weights != 0, values * weights, 0)
        return values[:, 0] if values.shape[1] == 1 else values.sum(1)
