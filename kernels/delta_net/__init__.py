"""Gated DeltaNet: the convolution, the recurrence and the gated norm."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bringup.kernels.norm import Norm
from bringup.kernels.sizes import JOURNAL

L2_EPS = 1e-6


@dataclass(frozen=True)
class DeltaWeights:
    key_heads: int
    conv: Tensor  # [taps, channels] fp32, oldest tap first; channels are q, k, v
    decay_rate: Tensor  # [value heads] fp32, -exp(A_log)
    dt_bias: Tensor  # [value heads] fp32
    norm: Norm


class DeltaState(NamedTuple):
    """What each sequence carries between steps. A slot needs no clearing before its next use.

    The Triton decode step notes each update in the journal, and folds the journal into `matrix`
    when it is full. So once a sequence decodes, `matrix` alone is stale and it cannot prefill.
    """

    inputs: Tensor  # [slots, taps, channels] the convolution's latest inputs, at position % taps
    matrix: Tensor  # [slots, value heads, key size, value size] fp32
    journal_keys: Tensor  # [slots, value heads, JOURNAL, key size]
    journal_values: Tensor  # [slots, value heads, JOURNAL, value size] fp32
    journal_decays: Tensor  # [slots, value heads, JOURNAL] fp32, log decay since the last fold

    @classmethod
    def allocate(
        cls, slots: int, weights: DeltaWeights, dtype: torch.dtype, device: torch.device
    ) -> "DeltaState":
        heads, size = len(weights.dt_bias), len(weights.norm.weight)
        empty = partial(torch.empty, device=device)
        return cls(
            empty(slots, *weights.conv.shape, dtype=dtype),
            empty(slots, heads, size, size),
            empty(slots, heads, JOURNAL, size, dtype=dtype),
            empty(slots, heads, JOURNAL, size),
            empty(slots, heads, JOURNAL),
        )
