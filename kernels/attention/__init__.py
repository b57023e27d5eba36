"""Causal attention over a paged cache, with the norms, rotation and gate around it."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from bringup.kernels.norm import Norm


@dataclass(frozen=True)
class Heads:
    count: int  # of query heads
    scale: float
    gated: bool  # each query head is followed by as many output gates
    rotary: Tensor  # [positions, 2, pairs] fp32 cosines and sines; j pairs with j + pairs
    norms: tuple[Norm, Norm] | None  # of queries, and of keys
    fp8_output: bool = False  # whether its reader wants FP8
    sinks: Tensor | None = None  # [count] fp32: one more logit for each head, with no value
    window: int | None = None  # the keys that a query sees, its own included


class KvCache(NamedTuple):
    keys: Tensor  # [KV heads, pages, PAGE, head size]
    values: Tensor  # [KV heads, pages, PAGE, value size]
