"""The benchmark's HTTP client. It runs in a process of its own, so that it never slows the server.

It reads a `Load` as JSON. It prints a line as each request ends, then all the traces as JSON.
"""

import asyncio
import json
import signal
import sys
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp
import uvloop

from bringup.runtime.collector import rare_collections
from bringup.runtime.config import Progress
from bringup.runtime.processes import allow_many_sockets, python_command

SILENCE_SECONDS = 3600  # after which a request has failed


class Load(NamedTuple):
    url: str
    concurrency: int
    bodies: list[dict[str, Any]]
    arrivals: list[float]  # seconds from the start
    key: str = ""


@dataclass
class Trace:
    """One request. Times are in seconds on the client's clock."""

    arrival: float = 0.0  # from the start of the run
    queued: float = 0.0  # waiting for one of the client's slots
    start: float = 0.0
    end: float = 0.0
    chunks: list[float] = field(default_factory=list)  # when each message with a choice came
    input_tokens: int = 0
    output_tokens: int = 0
    error: str = ""


class BenchError(RuntimeError):
    pass


async def drive(load: Load, progress: Progress) -> list[Trace]:
    """Sends the load from a new process, and raises unless every request was served in full."""
    command, environment = python_command(__name__)
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command, env=environment, stdin=pipe, stdout=pipe
    )
    assert process.stdin and process.stdout
    try:
        process.stdin.write(json.dumps(load).encode())
        process.stdin.close()
        for done in range(len(load.bodies)):
            await process.stdout.readline()
            progress(done + 1, len(load.bodies))
        output = await process.stdout.read()
        if status := await process.wait():
            raise BenchError(f"the benchmark's client ended with status {status}")
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    traces = [Trace(**trace) for trace in json.loads(output)]
    if errors := [trace.error for trace in traces if trace.error]:
        raise BenchError(f"{len(errors)} of {len(traces)} requests failed; the first: {errors[0]}")
    return traces


def open_session(key: str) -> aiohttp.ClientSession:
    authorization = {"Authorization": f"Bearer {key}"} if key else {}
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),  # the default would cap the concurrency at 100
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=60, sock_read=SILENCE_SECONDS),
        headers={"Content-Type": "application/json", **authorization},
        middlewares=[_resend],
    )


async def _resend(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """A server may close a connection just as we reuse it, as llama.cpp does after a stream."""
    try:
        return await send(request)
    except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
        return await send(request)


async def send_all(load: Load) -> list[Trace]:
    slots, url = asyncio.Semaphore(load.concurrency), f"{load.url}/v1/completions"

    async def send(body: dict[str, Any], data: str, delay: float) -> Trace:
        await asyncio.sleep(delay)
        arrival = time.perf_counter()
        async with slots:
            trace = Trace(arrival=delay, start=time.perf_counter())
            trace.queued = trace.start - arrival
            try:
                async with session.post(url, data=data) as response:
                    await _read(response, trace)
                _check(body, trace)
            except (BenchError, aiohttp.ClientError, TimeoutError, ValueError) as error:
                trace.error = str(error) or type(error).__name__
            trace.end = time.perf_counter()
        print(flush=True)
        return trace

    async with open_session(load.key) as session:
        return await asyncio.gather(
            *map(send, load.bodies, map(json.dumps, load.bodies), load.arrivals)
        )


async def _read(response: aiohttp.ClientResponse, trace: Trace) -> None:
    if response.status != 200:
        raise BenchError(f"HTTP {response.status}: {(await response.text())[:500]}")
    partial = b""
    async for data in response.content.iter_any():
        now = time.perf_counter()
        *lines, partial = (partial + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or (payload := line[5:].strip()) == b"[DONE]":
                continue
            message = json.loads(payload.decode())
            if "error" in message:
                raise BenchError(f"the server sent {message['error']}")
            if message.get("choices"):
                trace.chunks.append(now)
            if usage := message.get("usage"):
                trace.input_tokens = usage["prompt_tokens"]
                trace.output_tokens = usage["completion_tokens"]


def _check(body: dict[str, Any], trace: Trace) -> None:
    if not trace.chunks:
        raise BenchError("no token came")
    wanted = body["max_tokens"]
    if not (wanted if body.get("ignore_eos") else 1) <= trace.output_tokens <= wanted:
        raise BenchError(f"asked for {wanted} tokens, and got {trace.output_tokens}")
    if isinstance(body["prompt"], list) and trace.input_tokens != len(body["prompt"]):
        raise BenchError(f"sent {len(body['prompt'])} tokens, and {trace.input_tokens} were read")


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which stops us
    allow_many_sockets()
    load = Load(*json.load(sys.stdin))
    with rare_collections():
        traces = uvloop.run(send_all(load))
    print(json.dumps([vars(trace) for trace in traces]))
