"""What a rank is asked, and what it answers. Token ids only: text stops at the engine."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Finish = Literal["stop", "length"]
MIN_TEMPERATURE = 1e-5  # a lower one is greedy: dividing by it could overflow


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 16
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int | None = None
    stop_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None  # scores each output token, with so many of the likeliest
    score_prompt: bool = False  # with `logprobs`, also the prompt's tokens after its first


@dataclass(frozen=True)
class Request:
    id: int
    prompt: list[int]
    sampling: Sampling


class Score(NamedTuple):
    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens at this position, with theirs


class Token(NamedTuple):
    request: int
    id: int
    finish: Finish | None  # set on the request's last token
    scores: tuple[Score, ...] = ()  # its own, after the prompt's if it is the first


@dataclass(frozen=True)
class RankInfo:
    device: str  # the GPU's name, or "cpu"
    kernels: str  # "triton" or "torch"
    exchange: str  # how tokens travel between ranks
    activations: str  # the lowest precision that activations are rounded to
    kv_dtype: str
    launch_table: str  # the path of the table in use, or "defaults"
    max_length: int  # the longest prompt plus completion that this rank takes
    cache_tokens: int
    weights_seconds: float = 0.0  # to read or draw them, and pack them on the device


class ExpertActivity(NamedTuple):
    """Running totals on one rank, over steps that only decode."""

    layer_steps: int  # steps x layers
    active_slots: int  # this rank's expert slots that got a token, summed over `layer_steps`


class Round(NamedTuple):
    """One pass of online rebalancing over all layers."""

    step: int  # at which it ended
    balance: float  # the busiest rank over the mean rank, for the tokens since the last round
    slots_moved: int  # over all ranks


class Cost(NamedTuple):
    """Totals over the steps of a profile."""

    name: str
    calls: int
    us: float
    read: int  # bytes, or 0 where they are not known


class Profile(NamedTuple):
    whole: Cost  # its calls are the steps
    kernels: list[Cost]  # slowest first
    bytes_per_us: float  # that the device can read

    def share_of_floor(self, cost: Cost) -> float:
        return cost.read / self.bytes_per_us / cost.us
