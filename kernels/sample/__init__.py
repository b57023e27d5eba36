"""Picking the next token: temperature, then top-k, then top-p.

Tokens that tie with the last one kept are kept too. The draw inverts the cumulative distribution
in vocabulary order, so that the host owns all randomness.
"""

from typing import NamedTuple

from torch import Tensor


class Draws(NamedTuple):
    """One entry a row of logits. Greedy is `top_k` 1 with `uniform` 0."""

    temperature: Tensor  # fp32, above 0
    top_k: Tensor  # int32, from 1 to the size of the vocabulary
    top_p: Tensor  # fp32
    uniform: Tensor  # fp32, in [0, 1)
