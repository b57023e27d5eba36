"""Choosing each token's experts, and a slot that holds each of them."""

from typing import NamedTuple

from torch import Tensor


class Router(NamedTuple):
    top_k: int
    replicas: Tensor  # [experts, most replicas] int32, the slots that hold each expert
    replica_counts: Tensor  # [experts] int32; successive rows take turns among the replicas


class Routes(NamedTuple):
    slots: Tensor  # [rows, top_k] int32; -1 in padding rows
    weights: Tensor  # [rows, top_k] fp32
