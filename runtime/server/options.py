"""The bodies of requests: OpenAI's options, and vLLM's that clients rely on."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from bringup.errors import InputError
from bringup.runtime.query import Query
from bringup.runtime.request import Sampling
from bringup.runtime.tokenizer import Chat

T = TypeVar("T")
# Failing fast, or a long list of the wrong type would cost an error an item.
ListOf = Annotated[list[T], Field(fail_fast=True)]

MAX_BODY_BYTES = 8 * 2**20
MAX_PROMPTS = 2048
MAX_SCORES = 2**20  # log-probabilities in one answer

# Options that we lack, each with the value at which it asks for nothing. Clients send these.
NEUTRAL: dict[str, object] = {
    "best_of": 1,
    "frequency_penalty": 0,
    "logit_bias": {},
    "min_p": 0,
    "min_tokens": 0,
    "n": 1,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "skip_special_tokens": True,
    "suffix": "",
}
UNIONS = {
    "content": "must be text, or a list of text parts",
    "prompt": "must be text, token ids, or a list of either",
    "stop": "must be a string or a list of strings",
}


class Options(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return (
            {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given
        )

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the body is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise InputError("the body must be a JSON object")
        for name in NEUTRAL.keys() & given.keys():
            if given.pop(name) not in (None, NEUTRAL[name]):
                raise InputError(f"{name} is not supported, except as {json.dumps(NEUTRAL[name])}")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InputError(_explain(error)) from None


def limit_scores(queries: list[Query]) -> None:
    sampling = queries[0].sampling
    if sampling.logprobs is not None:
        tokens = sum(sampling.max_tokens + len(q.prompt) * sampling.score_prompt for q in queries)
        if (count := tokens * (sampling.logprobs + 1)) > MAX_SCORES:
            raise InputError(
                f"a request gets up to {MAX_SCORES:,} log-probabilities, not {count:,}"
            )


def _explain(error: ValidationError) -> str:
    first = error.errors(include_input=False, include_url=False)[0]
    path = [str(part)[:100] for part in first["loc"]]
    if first["type"] == "extra_forbidden":
        return f"{'.'.join(path)} is not supported"
    if union := next((name for name in path[:-1] if name in UNIONS), None):
        return f"{union} {UNIONS[union]}"
    return f"{'.'.join(path)}: {first['msg']}"


class StreamOptions(Options):
    include_usage: bool | None = None


class ModelOptions(Options):
    model: str | None = None


class TokenizeOptions(ModelOptions):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeOptions(ModelOptions):
    tokens: ListOf[int]


class GenerationOptions(ModelOptions):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    stop: str | ListOf[str] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    cache_salt: str | None = None  # keeps requests from sharing a prefix cache; ours never do

    def _query(self, prompt: list[int], **more: Any) -> Query:
        top_k = 0 if self.top_k == -1 else self.top_k  # vLLM's older way to keep every token
        sampling = Sampling(
            temperature=self.temperature, top_k=top_k, top_p=self.top_p, seed=self.seed, **more
        )
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return Query(prompt, sampling, tuple(stop), self.ignore_eos)


class CompletionOptions(GenerationOptions):
    prompt: str | ListOf[int] | ListOf[str] | ListOf[ListOf[int]]
    max_tokens: int = 16
    logprobs: int | None = None
    echo: bool = False

    def prompts(self) -> list[str | list[int]]:
        prompts: Any = self.prompt
        if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        if len(prompts) > MAX_PROMPTS:
            raise InputError(f"a request takes up to {MAX_PROMPTS} prompts, not {len(prompts)}")
        return prompts

    def query(self, prompt: list[int]) -> Query:
        return self._query(
            prompt, max_tokens=self.max_tokens, logprobs=self.logprobs, score_prompt=self.echo
        )


class TextPart(Options):
    type: Literal["text"]
    text: str


class Message(Options):
    role: str
    content: str | ListOf[TextPart]

    def plain(self) -> dict[str, str]:
        parts = self.content
        text = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
        return {"role": self.role, "content": text}


class ChatOptions(GenerationOptions):
    messages: Annotated[ListOf[Message], Field(min_length=1)]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None  # the newer name
    logprobs: bool = False
    top_logprobs: int = 0
    chat_template_kwargs: dict[str, Any] = {}

    def chat(self) -> Chat:
        return Chat([message.plain() for message in self.messages], self.chat_template_kwargs)

    def query(self, prompt: list[int], max_length: int) -> Query:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        limits = self.max_completion_tokens, self.max_tokens, max(1, max_length - len(prompt))
        return self._query(
            prompt,
            max_tokens=next(limit for limit in limits if limit is not None),
            logprobs=self.top_logprobs if self.logprobs else None,
        )
