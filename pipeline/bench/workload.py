"""What a benchmark sends."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bringup.errors import InputError
from bringup.runtime.query import Query
from bringup.runtime.request import Sampling

WARMUP_TOKENS = 16
LATENCIES = ("ttft", "tpot", "e2el")


@dataclass(frozen=True)
class Workload:
    concurrency: int = 128  # the most requests in flight
    requests: int = 256  # in each repeat
    input_tokens: int = 2
    output_tokens: int = 512
    range_ratio: float = 0.0  # r draws each length L from L(1 - r) to L(1 + r)
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    ignore_eos: bool = True
    repeats: int = 3
    warmup_requests: int | None = None  # None sends as many as `concurrency`
    request_rate: float | None = None  # a second; None sends all at once
    burstiness: float = 1.0  # the shape of the gaps' gamma distribution; 1 is Poisson
    goodput: dict[str, float] = field(default_factory=dict)  # limits in ms, by latency

    def validate(self, max_length: int) -> None:
        for name in ("concurrency", "requests", "input_tokens", "output_tokens", "repeats"):
            if getattr(self, name) < 1:
                raise InputError(f"{name} must be at least 1, not {getattr(self, name)}")
        if (self.warmup_requests or 0) < 0:
            raise InputError(f"warmup_requests must be 0 or more, not {self.warmup_requests}")
        if not 0 <= self.range_ratio < 1:
            raise InputError(f"range_ratio must be at least 0 and below 1, not {self.range_ratio}")
        for name in "request_rate", "burstiness":
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be above 0 and finite, not {value}")
        if not all(name in LATENCIES and ms > 0 for name, ms in self.goodput.items()):
            raise InputError(f"goodput takes limits above 0 for {', '.join(LATENCIES)}")
        Query("", Sampling(self.output_tokens, self.temperature, self.top_k, self.top_p))
        longest = self._bounds(self.input_tokens)[1] + self._bounds(self.output_tokens)[1]
        if longest > max_length:
            raise InputError(
                f"input_tokens and output_tokens come to {longest}, over the limit of {max_length}"
            )

    def warmup(self) -> "Workload":
        requests = self.concurrency if self.warmup_requests is None else self.warmup_requests
        output_tokens = min(self.output_tokens, WARMUP_TOKENS)
        return replace(self, requests=requests, output_tokens=output_tokens, request_rate=None)

    @property
    def total_requests(self) -> int:
        return self.warmup().requests + self.repeats * self.requests

    def arrivals(self, rng: np.random.Generator) -> list[float]:
        """Scaled as in vLLM, so that every run has exactly the rate."""
        if self.request_rate is None:
            return [0.0] * self.requests
        times = rng.gamma(self.burstiness, size=self.requests).cumsum()
        return (times * self.requests / self.request_rate / (times[-1] or 1)).tolist()

    def random_prompts(self, vocab_size: int, rng: np.random.Generator) -> Iterator[list[int]]:
        """Token ids, so that their lengths are exact."""
        while True:
            size = rng.integers(*self._bounds(self.input_tokens), endpoint=True)
            yield rng.integers(vocab_size, size=size).tolist()

    def bodies(
        self, prompts: Iterator[str | list[int]], rng: np.random.Generator
    ) -> list[dict[str, Any]]:
        """For `/v1/completions`."""
        outputs = rng.integers(*self._bounds(self.output_tokens), self.requests, endpoint=True)
        common = {
            "temperature": self.temperature,
            "top_p": self.top_p,
            **({"ignore_eos": True} if self.ignore_eos else {}),
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return [common | {"prompt": next(prompts), "max_tokens": n} for n in outputs.tolist()]

    def _bounds(self, length: int) -> tuple[int, int]:
        low, high = length * (1 - self.range_ratio), length * (1 + self.range_ratio)
        return max(1, math.floor(low)), math.ceil(high)
