"""The bodies of answers, whole or as server-sent events, in OpenAI's shapes."""

import json
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

from bringup.runtime.query import Completion, Delta
from bringup.runtime.request import Finish, Score
from bringup.runtime.tokenizer import Tokenizer

Body = dict[str, Any]
DONE = "data: [DONE]\n\n"


class _Part(NamedTuple):
    """What one choice carries: a whole completion, or one token of it."""

    prompt: int  # its position in the request
    text: str
    tokens: list[int]
    scores: Sequence[Score]
    finish: Finish | None


class Reply:
    prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]  # of a whole body, and of an event

    def __init__(self, model: str, tokenizer: Tokenizer, streams: bool) -> None:
        self._tokenizer, self._streams = tokenizer, streams
        self._head = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "object": self.kinds[streams],
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, completions: Sequence[Completion]) -> Body:
        choices = [
            self._choice(_Part(index, each.text, each.tokens, each.scores, each.finish))
            for index, each in enumerate(completions)
        ]
        prompt_tokens = sum(each.prompt_tokens for each in completions)
        return self._body(choices, prompt_tokens, sum(each.output_tokens for each in completions))

    def token_event(self, delta: Delta) -> str:
        part = _Part(delta.query, delta.text, [delta.token], delta.scores, delta.finish)
        return event(self._head | {"choices": [self._choice(part)]})

    def usage_event(self, prompt_tokens: int, completion_tokens: int) -> str:
        return event(self._body([], prompt_tokens, completion_tokens))

    def _choice(self, part: _Part) -> Body:
        raise NotImplementedError

    def _body(self, choices: list[Body], prompt: int, completion: int) -> Body:
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }
        return self._head | {"choices": choices, "usage": usage}


class CompletionReply(Reply):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(
        self, model: str, tokenizer: Tokenizer, streams: bool, echoes: Sequence[list[int]]
    ) -> None:
        super().__init__(model, tokenizer, streams)
        self._echoes = dict(enumerate(echoes))  # prompts, until they are sent
        self._offsets: Counter[int] = Counter()
        self._event_head = f'data: {json.dumps(self._head)[:-1]}, "choices": [{{"index": '

    def token_event(self, delta: Delta) -> str:
        """Runs for every token, so in the usual case only the text goes through the encoder."""
        if delta.scores or self._echoes:
            return super().token_event(delta)
        finish = f'"{delta.finish}"' if delta.finish else "null"
        return (
            f'{self._event_head}{delta.query}, "text": {json.dumps(delta.text)}, '
            f'"logprobs": null, "finish_reason": {finish}}}]}}\n\n'
        )

    def _choice(self, part: _Part) -> Body:
        index, text, tokens, scores, finish = part
        if prompt := self._echoes.pop(index, None):
            text, tokens = self._tokenizer.spell(prompt) + text, prompt + tokens
        logprobs = self._logprobs(index, tokens, scores) if scores else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}

    def _logprobs(self, index: int, tokens: list[int], scores: Sequence[Score]) -> Body:
        unscored = [None] * (len(tokens) - len(scores))  # a prompt's first token
        names = [self._tokenizer.spell([token]) for token in tokens]
        *offsets, self._offsets[index] = accumulate(map(len, names), initial=self._offsets[index])
        # Parts of characters can share a name. The likeliest comes last, and so keeps it.
        tops = [
            {name: score.logprob} | {self._tokenizer.spell([i]): p for i, p in score.top[::-1]}
            for name, score in zip(names[len(unscored) :], scores, strict=True)
        ]
        return {
            "tokens": names,
            "token_logprobs": [*unscored, *(score.logprob for score in scores)],
            "top_logprobs": [*unscored, *tops],
            "text_offset": offsets,
        }


class ChatReply(Reply):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    _begun = False

    def _choice(self, part: _Part) -> Body:
        index, text, tokens, scores, finish = part
        # The role comes with the first token: an event of its own would flatter the TTFT.
        message = {"content": text} if self._begun else {"role": "assistant", "content": text}
        self._begun = True
        entries = [
            self._entry(token, score.logprob)
            | {"top_logprobs": [self._entry(*t) for t in score.top]}
            for token, score in zip(tokens, scores, strict=False)
        ]
        return {
            "index": index,
            "delta" if self._streams else "message": message,
            "logprobs": {"content": entries} if scores else None,
            "finish_reason": finish,
        }

    def _entry(self, token: int, logprob: float) -> Body:
        name = self._tokenizer.spell([token])
        whole = "\ufffd" not in name
        return {"token": name, "logprob": logprob, "bytes": list(name.encode()) if whole else None}


def event(body: Body) -> str:
    return f"data: {json.dumps(body)}\n\n"


def error_body(status: int, message: str) -> Body:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}
