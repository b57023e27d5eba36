"""What a benchmark sends."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bringup.errors import InputError
from bringup.runtime.query import Query
from bringup.runtime.request import Sampling

WARMUP_TOKENS = 16


@dataclass(frozen=True)
class Workload:
    """Prompts of random tokens, with a fixed number of requests in flight."""

    concurrency: int = 128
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

    def validate(self, max_length: int) -> None:
        for name in ("concurrency", "requests", "input_tokens", "output_tokens", "repeats"):
            if getattr(self, name) < 1:
                raise InputError(f"{name} must be at least 1, not {getattr(self, name)}")
        if (self.warmup_requests or 0) < 0:
            raise InputError(f"warmup_requests must be 0 or more, not {self.warmup_requests}")
        if not 0 <= self.range_ratio < 1:
            raise InputError(f"range_ratio must be at least 0 and below 1, not {self.range_ratio}")
        Query("", Sampling(self.output_tokens, self.temperature, self.top_k, self.top_p))
        longest = self._bounds(self.input_tokens)[1] + self._bounds(self.output_tokens)[1]
        if longest > max_length:
            raise InputError(
                f"input_tokens and output_tokens come to {longest}, over the limit of {max_length}"
            )

    def warmup(self) -> "Workload":
        requests = self.concurrency if self.warmup_requests is None else self.warmup_requests
        output_tokens = min(self.output_tokens, WARMUP_TOKENS)
        return replace(self, requests=requests, output_tokens=output_tokens)

    def bodies(self, model: str, vocab_size: int, rng: np.random.Generator) -> list[dict[str, Any]]:
        """Bodies for `/v1/completions`. Prompts are token ids, so that their lengths are exact."""
        inputs, outputs = (
            rng.integers(*self._bounds(length), size=self.requests, endpoint=True).tolist()
            for length in (self.input_tokens, self.output_tokens)
        )
        common = {
            "model": model,
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "ignore_eos": self.ignore_eos,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return [
            common | {"prompt": rng.integers(vocab_size, size=size).tolist(), "max_tokens": output}
            for size, output in zip(inputs, outputs, strict=True)
        ]

    def _bounds(self, length: int) -> tuple[int, int]:
        low, high = length * (1 - self.range_ratio), length * (1 + self.range_ratio)
        return max(1, math.floor(low)), math.ceil(high)
