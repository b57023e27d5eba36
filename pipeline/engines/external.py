"""An OpenAI-compatible server, standing in for our engine. It does its own tokenising."""

import asyncio
import json
import time
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from bringup.errors import InputError
from bringup.pipeline.bench.client import open_session
from bringup.pipeline.engines import preset
from bringup.pipeline.engines.settings import api_key
from bringup.pipeline.setup import Setup
from bringup.runtime.config import EngineConfig, Progress
from bringup.runtime.processes import EngineError, explain
from bringup.runtime.query import Completion, Query
from bringup.runtime.request import Score
from bringup.runtime.tokenizer import Chat

Body = dict[str, Any]


class External:
    def __init__(self, setup: Setup, server: preset.Server) -> None:
        self.url = server.url.rstrip("/").removesuffix("/v1")
        self.settings, self._process = setup.engine, server.process
        self.key = "" if server.process else api_key()
        groups = setup.ranks // setup.engine.tp if server.process else 1
        self._concurrency = groups * setup.engine.max_sequences
        if server.process:
            self.run(self._await_health())
            server.note_workers()
        self.model = server.model or self.run(self._first_model())

    @property
    def error(self) -> EngineError | None:
        if self._process and (status := self._process.poll()) is not None:
            return EngineError(f"the {self.settings.name} server ended: {explain(status)}")
        return None

    def run[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return uvloop.run(coroutine)

    def generate(self, queries: Sequence[Query], progress: Progress) -> list[Completion]:
        async def complete_all() -> list[Completion]:
            slots, done = asyncio.Semaphore(self._concurrency), 0

            async def complete(query: Query) -> Completion:
                nonlocal done
                route = "chat/completions" if isinstance(query.prompt, Chat) else "completions"
                async with slots:
                    reply = await self._ask(session, f"/v1/{route}", self._body(query))
                progress(done := done + 1, len(queries))
                return _completion(query, reply)

            async with open_session(self.key) as session:
                progress(0, len(queries))
                return await asyncio.gather(*map(complete, queries))

        return self.run(complete_all())

    def _body(self, query: Query) -> Body:
        """Only OpenAI's own options, unless the query needs more."""
        sampling, prompt = query.sampling, query.prompt
        body: Body = {"model": self.model, "max_tokens": sampling.max_tokens}
        body |= {"temperature": sampling.temperature, "stop": list(query.stop) or None}
        if isinstance(prompt, Chat):
            body |= {"messages": prompt.messages, "chat_template_kwargs": prompt.variables or None}
        else:
            body |= {"prompt": prompt, "logprobs": sampling.logprobs}
            body["echo"] = sampling.score_prompt or None
        if sampling.temperature:
            body |= {"top_p": sampling.top_p, "seed": sampling.seed}
            body["top_k"] = sampling.top_k or self.settings.preset.all_tokens
        return {name: value for name, value in body.items() if value is not None}

    async def _ask(self, session: aiohttp.ClientSession, path: str, body: Body | None) -> Body:
        try:
            method = "POST" if body else "GET"
            async with session.request(method, self.url + path, json=body) as got:
                if got.status != 200:
                    text = (await got.text())[:500]
                    raise InputError(f"{self.url}{path} answered HTTP {got.status}: {text}")
                return json.loads(await got.read())
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            cause = str(error) or type(error).__name__
            if self._process:
                await asyncio.sleep(1)  # its sockets close before it has a status
            raise self.error or EngineError(f"{self.url}{path} failed: {cause}") from None

    async def _first_model(self) -> str:
        async with open_session(self.key) as session:
            reply = await self._ask(session, "/v1/models", None)
        try:
            return reply["data"][0]["id"]
        except (LookupError, TypeError):
            raise InputError(f"{self.url} lists no model; set engine.model") from None

    async def _await_health(self) -> None:
        url, minutes = self.url + self.settings.preset.health, self.settings.start_minutes
        deadline = time.monotonic() + 60 * minutes
        while not self.error and time.monotonic() < deadline:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(30), aiohttp.request("GET", url) as response:
                    if response.status == 200:
                        return
            await asyncio.sleep(0.5)
        raise self.error or EngineError(f"{url} was not healthy in engine.start_minutes={minutes}")


def _completion(query: Query, reply: Body) -> Completion:
    try:
        (choice,), usage = reply["choices"], reply["usage"]
        text = (choice["message"]["content"] if "message" in choice else choice["text"]) or ""
        counts = usage["prompt_tokens"], usage["completion_tokens"]
        scores = _scores(choice.get("logprobs") or {}) if query.sampling.score_prompt else ()
    except (AttributeError, KeyError, TypeError, ValueError):
        raise EngineError(f"the server's answer is not OpenAI's: {str(reply)[:300]}") from None
    if query.sampling.score_prompt and len(scores) < counts[0] - 1:
        raise InputError("the server returns no log-probabilities for the prompt")
    is_cut = choice.get("finish_reason") == "length"
    for stop in query.stop:  # some servers leave it in
        text = text.partition(stop)[0]
    return Completion(text, [], "length" if is_cut else "stop", *counts, scores)


def _scores(logprobs: Body) -> tuple[Score, ...]:
    """The API names tokens by their text, so the likeliest have the id -1."""
    pairs = zip(logprobs.get("token_logprobs", ()), logprobs.get("top_logprobs", ()), strict=True)
    return tuple(Score(own, ((-1, max(top.values())),)) for own, top in list(pairs)[1:])


@contextmanager
def connected(
    setup: Setup, config: EngineConfig, placement: Path | None, folder: Path
) -> Iterator[External]:
    if setup.engine.is_url:
        yield External(setup, preset.Server(str(setup.engine.url), setup.engine.model))
    else:
        with preset.started(setup, config, placement, folder) as server:
            yield External(setup, server)
