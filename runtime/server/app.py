"""The HTTP server, on the engine's event loop."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from bringup.errors import InputError
from bringup.runtime.engine import Engine, Stream
from bringup.runtime.processes import EngineError
from bringup.runtime.query import Query
from bringup.runtime.server import protocol
from bringup.runtime.server.protocol import CompletionOptions, CompletionReply

LOOPBACK = "127.0.0.1"
BACKLOG = 4096  # a benchmark opens all its connections at once
SHUTDOWN_SECONDS = 0.5


class Api:
    def __init__(self, engine: Engine, model: str) -> None:
        self._engine = engine
        self._model = model
        weights = engine.config.model.weights
        # `vllm bench serve` loads its tokenizer from the root.
        self._root = str(weights) if isinstance(weights, Path) else model
        self._created = int(time.time())

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_errors], client_max_size=protocol.MAX_BODY_BYTES)
        app.router.add_get("/health", self.health)
        app.router.add_get("/v1/models", self.models)
        app.router.add_post("/v1/completions", self.completions)
        return app

    async def health(self, request: web.Request) -> web.Response:
        self._require_engine()
        return web.Response()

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
        options = CompletionOptions.parse(await request.read())
        if options.model not in (None, self._model, self._root):
            raise web.HTTPNotFound(text=f"no such model; this server has {self._model!r}")
        queries = options.queries()
        if isinstance(queries[0].prompt, str):  # long text must not stall the other streams
            queries = await asyncio.to_thread(list, map(self._tokenize, queries))
        self._require_engine()
        reply = CompletionReply(self._model)
        with self._engine.submit(queries) as stream:
            if not options.stream:
                return web.json_response(reply.whole(await stream.collect()))
            return await _stream(request, stream, reply, bool(options.stream_options.include_usage))

    def _tokenize(self, query: Query) -> Query:
        assert isinstance(query.prompt, str)
        return replace(query, prompt=self._engine.tokenizer.encode(query.prompt))

    def _require_engine(self) -> None:
        if self._engine.error:
            raise web.HTTPServiceUnavailable(text=str(self._engine.error))


async def _stream(
    request: web.Request, stream: Stream, reply: CompletionReply, usage: bool
) -> web.StreamResponse:
    """One event for each token and no other with a choice, as clients time every such event."""
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    response = web.StreamResponse(headers=headers)
    with contextlib.suppress(ConnectionError):  # the client has left
        await response.prepare(request)
        tokens = 0
        try:
            async for deltas in stream:
                tokens += len(deltas)
                await response.write("".join(map(reply.token_event, deltas)).encode())
            last = reply.usage_event(sum(stream.prompt_tokens), tokens) if usage else ""
        except (EngineError, InputError) as error:
            last = protocol.event(protocol.error_body(500, str(error)))
        await response.write_eof((last + protocol.DONE).encode())
    return response


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPError as error:
        status, message = error.status, error.text or error.reason
    except InputError as error:
        status, message = 400, str(error)
    except EngineError as error:
        status, message = 500, str(error)
    return web.json_response(protocol.error_body(status, message), status=status)


def bind(host: str = LOOPBACK, port: int = 0) -> socket.socket:
    """Port 0 takes a free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host} port {port}: {error}") from None


@contextlib.asynccontextmanager
async def serving(
    engine: Engine, model: str, host: str = LOOPBACK, port: int = 0
) -> AsyncIterator[str]:
    """Serves the engine under the name `model`, and gives the base URL."""
    runner = web.AppRunner(
        Api(engine, model).application(),
        access_log=None,
        handler_cancellation=True,  # so that a dropped client frees its slot at once
        shutdown_timeout=SHUTDOWN_SECONDS,
    )
    await runner.setup()
    try:
        site = web.SockSite(runner, bind(host, port), backlog=BACKLOG)
        await site.start()
        yield site.name
    finally:
        await runner.cleanup()
