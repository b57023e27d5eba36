"""lm-eval's model interface, over our engine or another's server."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from typing import NoReturn

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs

from bringup.errors import InputError
from bringup.pipeline.engines.external import External
from bringup.runtime.config import Progress
from bringup.runtime.engine import Engine
from bringup.runtime.query import Completion, Query
from bringup.runtime.request import Sampling
from bringup.runtime.tokenizer import Chat

NO_THINKING = {"enable_thinking": False}
SCORE_PROMPT = Sampling(1, logprobs=1, score_prompt=True)
SCORED_AT_ONCE = 1024  # requests; each of their tokens has a score in memory


class EngineModel(LM):
    tokenizer_name = "engine"

    def __init__(self, engine: Engine | External, progress: Progress, chat: bool = False) -> None:
        super().__init__()
        self.completions: dict[int, Completion] = {}  # by doc_id
        self.truncated = 0  # prompts that lost their start
        self.chat = chat
        self._engine, self._progress = engine, progress

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """The engine applies the template, so the messages pass through lm-eval as JSON."""
        return json.dumps(chat_history)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        queries = []
        for seed, (prompt, settings) in enumerate(request.args for request in requests):
            options = normalize_gen_kwargs(settings)
            cuts = max(options.get("top_k", 0), 0), options.get("top_p", 1.0)
            sampling = Sampling(options["max_gen_toks"], options["temperature"], *cuts, seed)
            content = Chat(json.loads(prompt), NO_THINKING) if self.chat else prompt
            queries.append(self._cut(Query(content, sampling, tuple(options["until"]))))
        completions = self._engine.generate(queries, self._progress)
        self.completions.update(zip((each.doc_id for each in requests), completions, strict=True))
        return [completion.text for completion in completions]

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        results: list[tuple[float, bool]] = []

        def progress(done: int, _: int) -> None:
            self._progress(len(results) + done, len(requests))

        for part in batched(requests, SCORED_AT_ONCE):
            results.extend(self._likelihoods(part, progress))
        return results

    def _likelihoods(
        self, requests: Sequence[Instance], progress: Progress
    ) -> list[tuple[float, bool]]:
        """As in lm-eval, the continuation is the tokens that the whole has beyond the context's."""
        contexts = [request.args[0].rstrip() for request in requests]
        if not all(contexts):
            raise InputError("tasks with an empty context are not supported")
        queries = [Query("".join(request.args), SCORE_PROMPT) for request in requests]
        completions = self._engine.generate([*map(self._cut, queries)], progress)
        lengths, results = self._lengths(contexts), []
        for context, query, done in zip(contexts, queries, completions, strict=True):
            whole = done.prompt_tokens
            if isinstance(self._engine, Engine):  # before any cut
                whole = len(self._engine.tokenizer.ids(query.prompt))
            end = done.prompt_tokens - 1
            scores = done.scores[max(0, end - (whole - lengths[context])) : end]
            is_greedy = all(score.logprob >= score.top[0][1] for score in scores)
            results.append((sum(score.logprob for score in scores), is_greedy))
        return results

    def loglikelihood_rolling(self, requests: list[Instance]) -> NoReturn:
        raise InputError("perplexity tasks are not supported")

    def _lengths(self, texts: list[str]) -> dict[str, int]:
        distinct = list(dict.fromkeys(texts))
        if isinstance(self._engine, Engine):
            return {text: len(self._engine.tokenizer.encode(text)) for text in distinct}
        counted = self._engine.generate([Query(t, Sampling(1)) for t in distinct], lambda *_: None)
        return {text: each.prompt_tokens for text, each in zip(distinct, counted, strict=True)}

    def _cut(self, query: Query) -> Query:
        """From the left, as lm-eval does. Another engine refuses a prompt that is too long."""
        if not isinstance(self._engine, Engine):
            return query
        max_tokens, max_length = query.sampling.max_tokens, self._engine.info.max_length
        if (room := max_length - max_tokens) < 1:
            raise InputError(
                f"the task generates {max_tokens} tokens, which leaves no room for a prompt "
                f"within the engine's limit of {max_length}"
            )
        ids = self._engine.tokenizer.ids(query.prompt)
        self.truncated += len(ids) > room
        return replace(query, prompt=ids[-room:])
