"""The HTTP server, on the engine's event loop."""

import asyncio
import contextlib
import hmac
import socket
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from bringup.errors import InputError
from bringup.runtime.collector import rare_collections
from bringup.runtime.engine import Engine, Stream
from bringup.runtime.processes import EngineError, allow_many_sockets
from bringup.runtime.query import Query, require_ids
from bringup.runtime.server.metrics import Metrics
from bringup.runtime.server.options import (
    MAX_BODY_BYTES,
    ChatOptions,
    CompletionOptions,
    DetokenizeOptions,
    GenerationOptions,
    ModelOptions,
    TokenizeOptions,
    limit_scores,
)
from bringup.runtime.server.replies import (
    DONE,
    ChatReply,
    CompletionReply,
    Reply,
    error_body,
    event,
)

LOOPBACK = "127.0.0.1"
BACKLOG = 4096  # a benchmark opens all its connections at once
SHUTDOWN_SECONDS = 0.5
LARGE_BODY_BYTES = 2**18
_ONE_THREAD = ThreadPoolExecutor(1)
KEYLESS = ("/health", "/metrics")  # for probes and scrapers


class Api:
    """Text is tokenised in a thread, so that a long one cannot stall the other streams."""

    def __init__(self, engine: Engine, model: str, key: str) -> None:
        self._engine, self._tokenizer = engine, engine.tokenizer
        self._model, self._key = model, key
        weights = engine.config.model.weights
        # `vllm bench serve` loads its tokenizer from the root.
        self._root = str(weights) if isinstance(weights, Path) else model
        self._created = int(time.time())
        self._metrics = Metrics(engine)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY_BYTES)
        app.router.add_get("/health", self.health)
        app.router.add_get("/metrics", self.metrics)
        app.router.add_get("/v1/models", self.models)
        app.router.add_post("/v1/completions", self.completions)
        app.router.add_post("/v1/chat/completions", self.chat)
        app.router.add_post("/tokenize", self.tokenize)
        app.router.add_post("/detokenize", self.detokenize)
        return app

    async def health(self, request: web.Request) -> web.Response:
        self._require_engine()
        return web.Response()

    async def metrics(self, request: web.Request) -> web.Response:
        return web.Response(
            body=self._metrics.text(), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    async def models(self, request: web.Request) -> web.Response:
        model = {
            "id": self._model,
            "object": "model",
            "created": self._created,
            "owned_by": "bringup",
            "root": self._root,
            "max_model_len": self._engine.info.max_length,
        }
        return web.json_response({"object": "list", "data": [model]})

    async def completions(self, request: web.Request) -> web.StreamResponse:
        options = await self._parse(request, CompletionOptions)
        given = options.prompts()
        prompts: Any = given
        if isinstance(given[0], str):
            prompts = await self._aside(request, lambda: [*map(self._tokenizer.ids, given)])
        echoes = prompts if options.echo else []
        reply = CompletionReply(self._model, self._tokenizer, options.stream, echoes)
        return await self._answer(request, options, [*map(options.query, prompts)], reply)

    async def chat(self, request: web.Request) -> web.StreamResponse:
        options = await self._parse(request, ChatOptions)
        prompt = await self._aside(request, lambda: self._tokenizer.ids(options.chat()))
        query = options.query(prompt, self._engine.info.max_length)
        reply = ChatReply(self._model, self._tokenizer, options.stream)
        return await self._answer(request, options, [query], reply)

    async def tokenize(self, request: web.Request) -> web.Response:
        options = await self._parse(request, TokenizeOptions)
        encode, limit = self._tokenizer.encode, self._engine.info.max_length
        ids = await self._aside(request, lambda: encode(options.prompt, options.add_special_tokens))
        return web.json_response({"count": len(ids), "max_model_len": limit, "tokens": ids})

    async def detokenize(self, request: web.Request) -> web.Response:
        ids = (await self._parse(request, DetokenizeOptions)).tokens
        require_ids(ids, self._engine.config.model.architecture.vocab_size)
        return web.json_response({"prompt": await asyncio.to_thread(self._tokenizer.spell, ids)})

    async def _aside[T](self, request: web.Request, work: Callable[[], T]) -> T:
        """Tokenising takes hundreds of bytes for each one read, so large bodies take turns."""
        is_large = len(await request.read()) > LARGE_BODY_BYTES
        return await asyncio.get_running_loop().run_in_executor(
            _ONE_THREAD if is_large else None, work
        )

    async def _parse[T: ModelOptions](self, request: web.Request, kind: type[T]) -> T:
        options = kind.parse(await request.read())
        if options.model not in (None, self._model, self._root):
            raise web.HTTPNotFound(text=f"no such model; this server has {self._model!r}")
        return options

    async def _answer(
        self, request: web.Request, options: GenerationOptions, queries: list[Query], reply: Reply
    ) -> web.StreamResponse:
        limit_scores(queries)
        self._require_engine()
        with self._engine.submit(queries) as stream, self._metrics.latency.time():
            if options.stream:
                usage = bool(options.stream_options.include_usage)
                return await self._stream(request, stream, reply, usage)
            completions = await stream.collect()
            if completions[0].scores:  # naming their tokens can take seconds
                return await asyncio.to_thread(lambda: web.json_response(reply.whole(completions)))
            return web.json_response(reply.whole(completions))

    async def _stream(
        self, request: web.Request, stream: Stream, reply: Reply, usage: bool
    ) -> web.StreamResponse:
        """One event for each token and no other with a choice, as clients time every such event."""
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        response, start = web.StreamResponse(headers=headers), time.perf_counter()
        with contextlib.suppress(ConnectionError):  # the client has left
            await response.prepare(request)
            tokens = 0
            try:
                async for deltas in stream:
                    if not tokens:
                        self._metrics.first_token.observe(time.perf_counter() - start)
                    tokens += len(deltas)
                    await response.write("".join(map(reply.token_event, deltas)).encode())
                last = reply.usage_event(sum(stream.prompt_tokens), tokens) if usage else ""
            except (EngineError, InputError) as error:
                last = event(error_body(500, str(error)))
            await response.write_eof((last + DONE).encode())
        return response

    def _require_engine(self) -> None:
        if self._engine.error:
            raise web.HTTPServiceUnavailable(text=str(self._engine.error))

    def _require_key(self, request: web.Request) -> None:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, f"Bearer {self._key}".encode()):
            raise web.HTTPUnauthorized(text="the API key is missing or wrong")

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if self._key and request.path not in KEYLESS:
                self._require_key(request)
            response = await handler(request)
        except web.HTTPError as error:
            response = _refusal(error.status, error.text or error.reason)
        except InputError as error:
            response = _refusal(400, str(error))
        except EngineError as error:
            response = _refusal(500, str(error))
        self._metrics.responses.labels(response.status).inc()
        return response


def _refusal(status: int, message: str) -> web.Response:
    return web.json_response(error_body(status, message), status=status)


def bind(host: str = LOOPBACK, port: int = 0) -> socket.socket:
    """Port 0 takes a free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host} port {port}: {error}") from None


@contextlib.asynccontextmanager
async def serving(
    engine: Engine, model: str, host: str = LOOPBACK, port: int = 0, key: str = ""
) -> AsyncIterator[str]:
    """Serves the engine under the name `model`, and gives the base URL."""
    allow_many_sockets()
    runner = web.AppRunner(
        Api(engine, model, key).application(),
        access_log=None,
        handler_cancellation=True,  # so that a dropped client frees its slot at once
        shutdown_timeout=SHUTDOWN_SECONDS,
    )
    await runner.setup()
    try:
        site = web.SockSite(runner, bind(host, port), backlog=BACKLOG)
        await site.start()
        with rare_collections():
            yield site.name
    finally:
        await runner.cleanup()
