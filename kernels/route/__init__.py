"""Choosing each token's experts, and a slot that holds each of them."""

from typing import NamedTuple

from torch import Tensor


class Groups(NamedTuple):
    """Scores are sigmoids of fp32 logits, and a group ranks by the sum of its best two."""

    total: int  # equal runs of experts
    kept: int  # for each token, which chooses among their experts alone
    scale: float  # what a token's weights add up to
    choice_bias: Tensor  # [experts] fp32, added to the scores for choosing and not for weighing


class Router(NamedTuple):
    """A batch with few rows uses each expert's first replica. In a large one, rows take turns."""

    weight: Tensor  # [experts, hidden], with one more row if the shared expert has a gate
    top_k: int
    replicas: Tensor  # [experts, most replicas] int32, the slots that hold each expert
    replica_counts: Tensor  # [experts] int32
    turns_from: int = 0  # rows of the widest rank
    load: Tensor | None = None  # [experts] int32, to which the routes of live rows are added
    bias: Tensor | None = None  # [experts], of the logits
    groups: Groups | None = None  # without them, weights are the softmax of the top k


class Routes(NamedTuple):
    """In padding, and where another rank holds the expert, the slot is -1 and the weight 0."""

    slots: Tensor  # [rows, top_k] int32
    weights: Tensor  # [rows, top_k] fp32
    ranks: int = 1  # that share these rows' routes
