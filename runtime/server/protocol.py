"""OpenAI's completions API: the options that we take, and the bodies that we answer with."""

import json
import time
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from bringup.errors import InputError
from bringup.runtime.query import Completion, Delta, Query
from bringup.runtime.request import Sampling

T = TypeVar("T")
# Failing fast, or a long list of the wrong type would cost an error an item.
ListOf = Annotated[list[T], Field(fail_fast=True)]

MAX_BODY_BYTES = 8 * 2**20
MAX_PROMPTS = 2048

# Options that we lack, each with the value at which it asks for nothing. Clients send these.
NEUTRAL: dict[str, object] = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "logit_bias": {},
    "logprobs": None,
    "min_p": 0,
    "min_tokens": 0,
    "n": 1,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "skip_special_tokens": True,
    "suffix": "",
}
UNIONS = {
    "prompt": "must be text, token ids, or a list of either",
    "stop": "must be a string or a list of strings",
}

DONE = "data: [DONE]\n\n"


class Options(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the body is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise InputError("the body must be a JSON object")
        given = {name: value for name, value in given.items() if value is not None}
        for name in NEUTRAL.keys() & given.keys():
            if given.pop(name) != NEUTRAL[name]:
                raise InputError(f"{name} is not supported, except as {json.dumps(NEUTRAL[name])}")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InputError(_explain(error)) from None


def _explain(error: ValidationError) -> str:
    first = error.errors(include_input=False, include_url=False)[0]
    path = [str(part)[:100] for part in first["loc"]]
    if first["type"] == "extra_forbidden":
        return f"{'.'.join(path)} is not supported"
    if len(path) > 1 and path[0] in UNIONS:
        return f"{path[0]} {UNIONS[path[0]]}"
    return f"{'.'.join(path)}: {first['msg']}"


class StreamOptions(Options):
    include_usage: bool | None = None


class GenerationOptions(Options):
    model: str | None = None
    max_tokens: int = 16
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

    def query(self, prompt: str | list[int]) -> Query:
        top_k = 0 if self.top_k == -1 else self.top_k  # vLLM's older way to keep every token
        sampling = Sampling(self.max_tokens, self.temperature, top_k, self.top_p, self.seed)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return Query(prompt, sampling, tuple(stop), self.ignore_eos)


class CompletionOptions(GenerationOptions):
    prompt: str | ListOf[int] | ListOf[str] | ListOf[ListOf[int]]

    def queries(self) -> list[Query]:
        prompts: Any = self.prompt
        if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        if len(prompts) > MAX_PROMPTS:
            raise InputError(f"a request takes up to {MAX_PROMPTS} prompts, not {len(prompts)}")
        return [self.query(prompt) for prompt in prompts]


class CompletionReply:
    def __init__(self, model: str) -> None:
        self._head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._event_head = f'data: {json.dumps(self._head)[:-1]}, "choices": [{{"index": '

    def whole(self, completions: Sequence[Completion]) -> dict[str, Any]:
        choices = [
            {"index": index, "text": each.text, "logprobs": None, "finish_reason": each.finish}
            for index, each in enumerate(completions)
        ]
        prompt_tokens = sum(each.prompt_tokens for each in completions)
        return self._body(choices, prompt_tokens, sum(len(each.tokens) for each in completions))

    def token_event(self, delta: Delta) -> str:
        """Runs for every token, so only the text goes through the JSON encoder."""
        finish = f'"{delta.finish}"' if delta.finish else "null"
        return (
            f'{self._event_head}{delta.query}, "text": {json.dumps(delta.text)}, '
            f'"logprobs": null, "finish_reason": {finish}}}]}}\n\n'
        )

    def usage_event(self, prompt_tokens: int, completion_tokens: int) -> str:
        return event(self._body([], prompt_tokens, completion_tokens))

    def _body(self, choices: list[Any], prompt: int, completion: int) -> dict[str, Any]:
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }
        return self._head | {"choices": choices, "usage": usage}


def event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"


def error_body(status: int, message: str) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}
