"""Choosing each token's experts, and a slot that holds each of them."""

from typing import NamedTuple

from torch import Tensor

from bringup.kernels.linear import Packed


class Router(NamedTuple):
    """A batch with few rows uses each expert's first replica. In a large one, rows take turns."""

    project: Packed  # unquantised; a row for each expert, then the shared expert's gate, if any
    top_k: int
    replicas: Tensor  # [experts, most replicas] int32, the slots that hold each expert
    replica_counts: Tensor  # [experts] int32
    turns_from: int = 0  # rows of the widest rank
    load: Tensor | None = None  # [experts] int32, to which the routes of live rows are added


class Routes(NamedTuple):
    """In padding, and where another rank holds the expert, the slot is -1 and the weight 0."""

    slots: Tensor  # [rows, top_k] int32
    weights: Tensor  # [rows, top_k] fp32
    ranks: int = 1  # that share these rows' routes
