"""What the engine is asked, and what it answers."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bringup.errors import InputError
from bringup.runtime.request import MIN_TEMPERATURE, Finish, Sampling, Score
from bringup.runtime.tokenizer import Chat, Tokenizer

MAX_LOGPROBS = 20
MAX_STOPS = 16
MAX_STOP_LENGTH = 256


@dataclass(frozen=True)
class Query:
    prompt: str | Chat | list[int]
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        """Checks what holds for any model, so that a stage can do so before one is loaded."""
        sampling = self.sampling
        if sampling.max_tokens < 1:
            raise InputError(f"max_tokens must be at least 1, not {sampling.max_tokens}")
        if not 0 <= sampling.temperature < math.inf:
            raise InputError(f"temperature must be 0 or more, not {sampling.temperature}")
        if not 0 < sampling.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {sampling.top_p}")
        if sampling.top_k < 0:
            raise InputError(f"top_k must be 0 (all tokens) or more, not {sampling.top_k}")
        if not 0 <= (sampling.logprobs or 0) <= MAX_LOGPROBS:
            raise InputError(f"logprobs must be from 0 to {MAX_LOGPROBS}, not {sampling.logprobs}")
        if len(self.stop) > MAX_STOPS or not all(0 < len(s) <= MAX_STOP_LENGTH for s in self.stop):
            raise InputError(
                f"stop takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters"
            )

    def prompt_ids(self, tokenizer: Tokenizer, vocab_size: int, max_length: int) -> list[int]:
        ids = tokenizer.ids(self.prompt)
        if not ids:
            raise InputError("the prompt is empty")
        if len(ids) + self.sampling.max_tokens > max_length:
            raise InputError(
                f"a prompt of {len(ids)} tokens and max_tokens={self.sampling.max_tokens} "
                f"exceed the limit of {max_length} tokens"
            )
        require_ids(ids, vocab_size)
        return ids

    def rank_sampling(self, tokenizer: Tokenizer, vocab_size: int) -> Sampling:
        """With every stop token, and values that fit the ranks' tensors."""
        sampling = self.sampling
        # A special token has no text, so a stop string that names one stops on its id.
        stops = {tokenizer.special[stop] for stop in self.stop if stop in tokenizer.special}
        return replace(
            sampling,
            temperature=0.0 if sampling.temperature < MIN_TEMPERATURE else sampling.temperature,
            top_k=sampling.top_k if sampling.top_k < vocab_size else 0,
            seed=None if sampling.seed is None else sampling.seed % 2**63,
            stop_tokens=sampling.stop_tokens.union(stops, () if self.ignore_eos else tokenizer.eos),
        )


def require_ids(ids: list[int], vocab_size: int) -> None:
    if ids and (min(ids) < 0 or max(ids) >= vocab_size):
        raise InputError(f"there are token ids outside 0 to {vocab_size - 1}")


class Delta(NamedTuple):
    """One generated token, and the text that it released."""

    query: int  # the position among those submitted together
    token: int
    text: str
    finish: Finish | None
    scores: tuple[Score, ...] = ()


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]  # with the stop token, or those of the stop string; none from another engine
    finish: Finish
    prompt_tokens: int
    output_tokens: int
    scores: tuple[Score, ...] = ()  # as `Token.scores`, joined
