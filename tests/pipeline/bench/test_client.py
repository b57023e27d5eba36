import asyncio
import json

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from bringup.pipeline.bench import client
from bringup.pipeline.bench.client import BenchError
from bringup.pipeline.bench.measure import Target, measure
from bringup.pipeline.bench.workload import Workload
from bringup.runtime.processes import python_command

TOKEN = {"choices": [{"text": "a"}]}
SMALL = Workload(concurrency=2, requests=3, input_tokens=4, output_tokens=2, repeats=2)


def usage(prompt, completion):
    return {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion}}


def sse(*events):
    return web.Response(text="".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events))


def run_against(handler, workload):
    async def run():
        app = web.Application()
        app.router.add_post("/v1/completions", handler)
        async with TestServer(app) as server:
            target, rng = (
                Target(f"http://127.0.0.1:{server.port}", "mock"),
                np.random.default_rng(0),
            )
            prompts = workload.random_prompts(1000, rng)
            return await measure(target, workload, prompts, rng, lambda *_: None)

    return asyncio.run(run())


def test_over_100_requests_are_in_flight_and_no_prompt_comes_twice(monkeypatch):
    prompts, everyone = [], asyncio.Barrier(110)
    command, environment = python_command(client.__name__)
    with_few_files = ["sh", "-c", 'ulimit -Sn 64; exec "$@"', "sh", *command]
    monkeypatch.setattr(client, "python_command", lambda _: (with_few_files, environment))

    async def handler(request):
        prompts.append(tuple((await request.json())["prompt"]))
        await asyncio.wait_for(everyone.wait(), 20)
        return sse(TOKEN, TOKEN, usage(4, 2))

    result = run_against(handler, Workload(110, 110, 4, 2, repeats=2))
    assert len(set(prompts)) == len(prompts) == 330
    assert (result["completed"], result["total_output_tokens"]) == (110, 220)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (lambda: sse(TOKEN, usage(4, 1)), "asked for 2 tokens, and got 1"),
        (lambda: sse(TOKEN, TOKEN, usage(3, 2)), "sent 4 tokens, and 3 were read"),
        (lambda: sse(usage(4, 2)), "no token came"),
        (lambda: sse(TOKEN, {"error": "on fire"}), "on fire"),
        (lambda: web.Response(status=503, text="busy"), "HTTP 503: busy"),
    ],
)
def test_a_failed_or_short_request_fails_the_run(reply, cause):
    async def handler(request):
        return reply()

    with pytest.raises(BenchError, match=cause):
        run_against(handler, SMALL)


def test_lengths_cover_the_range():
    workload = Workload(input_tokens=4, output_tokens=10, range_ratio=0.5)
    rng = np.random.default_rng(0)
    bodies = workload.bodies(workload.random_prompts(9, rng), rng)
    assert {len(body["prompt"]) for body in bodies} == set(range(2, 7))
    assert {body["max_tokens"] for body in bodies} == set(range(5, 16))


@pytest.mark.parametrize("burstiness", [0.25, 1, 4])
def test_arrivals_have_the_rate_and_gamma_gaps(burstiness):
    workload = Workload(requests=20_000, request_rate=50, burstiness=burstiness)
    arrivals = workload.arrivals(np.random.default_rng(0))
    assert arrivals[-1] == pytest.approx(400)
    assert np.diff(arrivals).std() == pytest.approx(0.02 / burstiness**0.5, rel=0.05)


def test_a_request_is_sent_again_if_its_connection_closes_unanswered():
    prompts = []

    async def handler(request):
        prompts.append((await request.json())["prompt"])
        if len(prompts) == 1:
            request.transport.close()
        return sse(TOKEN, TOKEN, usage(4, 2))

    assert run_against(handler, Workload(1, 1, 4, 2, repeats=1))["completed"] == 1
    assert len(prompts) == 3 and prompts[0] == prompts[1]
