import asyncio
import contextlib
import io
import json
import resource

import aiohttp
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from bringup.errors import InputError
from bringup.runtime.server.app import bind, serving
from bringup.runtime.server.options import MAX_BODY_BYTES, MAX_PROMPTS
from tests.fake_rank import MAX_LENGTH, fake_engine, goes_quiet


class Served:
    def __init__(self, engine, url):
        self.engine, self.url = engine, url

    def send(self, method, path, data=None, **options):
        async def send():
            async with aiohttp.request(method, self.url + path, data=data, **options) as response:
                return response.status, await response.text()

        return self.engine.run(send())

    def post(self, body):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self.send("POST", "/v1/completions", io.BytesIO(data))

    def events(self, body):
        status, text = self.post(body | {"stream": True})
        *events, done, rest = text.split("\n\n")
        assert (status, done, rest) == (200, "data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]


@contextlib.contextmanager
def serve(key="", **behaviour):
    with fake_engine(**behaviour) as engine:
        stack = contextlib.AsyncExitStack()
        url = engine.run(stack.enter_async_context(serving(engine, "echo", key=key)))
        yield Served(engine, url)
        engine.run(stack.aclose())


@pytest.fixture(scope="module")
def server():
    with serve() as server:
        yield server


def test_it_takes_more_connections_than_the_process_was_first_allowed_files():
    async def connect(url):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            replies = await asyncio.gather(*(session.get(f"{url}/health") for _ in range(300)))
            return {reply.status for reply in replies}

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        with serve() as server:
            assert server.engine.run(connect(server.url)) == {200}
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_openai_package_works(server):
    async def use():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            (model,) = (await client.models.list()).data
            options = {"model": model.id, "prompt": ["日本", "xy"], "max_tokens": 6}
            whole = await client.completions.create(**options)
            chunks = [c async for c in await client.completions.create(**options, stream=True)]
            with pytest.raises(openai.BadRequestError, match="n is not supported"):
                await client.completions.create(**options, n=2)
            return model, whole, [chunk.choices[0] for chunk in chunks]

    model, whole, choices = server.engine.run(use())
    assert server.url.startswith("http://127.0.0.1:")
    assert model.root == "echo"
    assert [choice.text for choice in whole.choices] == ["日本", "xyxyxy"]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (8, 12)
    assert "".join(choice.text for choice in choices if choice.index == 0) == "日本"


def test_vllm_bench_gets_one_chunk_a_token_then_usage(server):
    body = {"model": "echo", "prompt": "xy", "max_tokens": 3, "repetition_penalty": 1.0}
    body |= {"logprobs": None, "ignore_eos": True, "cache_salt": "warm-up"}
    *chunks, last = server.events(body | {"stream_options": {"include_usage": True}})
    choices = [(c["choices"][0]["text"], c["choices"][0]["finish_reason"]) for c in chunks]
    assert choices == [("x", None), ("y", None), ("x", "length")]
    assert last["choices"] == []
    assert last["usage"] == {"prompt_tokens": 2, "completion_tokens": 3, "total_tokens": 5}


def test_lm_eval_gets_a_choice_for_each_list_of_ids(server):
    prompts = [server.engine.tokenizer.encode(text) for text in ("1Question:", "2</s>")]
    body = {"prompt": prompts, "max_tokens": 256, "temperature": 0, "seed": 1234}
    _, text = server.post(body | {"stop": ["Question:", "</s>", "<|endoftext|>"]})
    assert [(c["index"], c["text"]) for c in json.loads(text)["choices"]] == [(0, "1"), (1, "2")]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_tokens": 9}, '"é\n😀X'),
        ({"max_tokens": 6}, '"é\n\ufffd'),
        ({"max_tokens": 40, "stop": "😀X"}, '"é\n'),
        ({"max_tokens": 8, "stop": ["😀X"]}, '"é\n😀'),
    ],
)
def test_streamed_text_equals_unstreamed(server, options, expected):
    body = {"prompt": '"é\n😀X'} | options
    assert json.loads(server.post(body)[1])["choices"][0]["text"] == expected
    assert "".join(event["choices"][0]["text"] for event in server.events(body)) == expected


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not valid JSON"),
        (b"\xff\xff", 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        pytest.param(b"[" * 100_000, 400, "not valid JSON", id="deep"),
        pytest.param(b" " * (MAX_BODY_BYTES + 1), 413, str(MAX_BODY_BYTES), id="large"),
        ({"prompt": None}, 400, "prompt: Field required"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": ["a", 1]}, 400, "prompt must be"),
        ({"prompt": [True]}, 400, "prompt must be"),
        ({"prompt": [10**30]}, 400, "token ids outside"),
        ({"prompt": "\ud83d"}, 400, "Unicode"),
        ({"prompt": ["a"] * (MAX_PROMPTS + 1)}, 400, "up to 2048 prompts"),
        ({"max_tokens": "5"}, 400, "max_tokens"),
        ({"max_tokens": MAX_LENGTH, "stream": True}, 400, "exceed"),
        ({"temperature": float("inf")}, 400, "temperature"),
        ({"temperature": 10**400}, 400, "temperature"),
        ({"stop": [""]}, 400, "stop takes"),
        ({"stop": ["a"] * 17}, 400, "stop takes"),
        ({"prompt": [[5] * 1000] * 64, "echo": True, "logprobs": 20}, 400, "up to 1,048,576"),
        ({"logprobs": 21}, 400, "logprobs must be from 0 to 20"),
        ({"repetition_penalty": 1.1}, 400, "repetition_penalty is not supported"),
        ({"max_token": 5}, 400, "max_token is not supported"),
        ({"stream_options": {"usage": True}}, 400, "stream_options.usage is not supported"),
        ({"model": "other"}, 404, "'echo'"),
    ],
)
def test_a_bad_request_is_refused_in_openais_shape(server, body, status, cause):
    got, text = server.post(body if isinstance(body, bytes) else {"prompt": "a"} | body)
    error = json.loads(text)["error"]
    assert (got, error["type"]) == (status, "invalid_request_error")
    assert cause in error["message"]
    assert server.send("GET", "/health")[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_client_frees_its_slot(server, stream):
    async def request():
        body = {"prompt": "a", "max_tokens": MAX_LENGTH - 1, "stream": stream}
        async with aiohttp.request("POST", f"{server.url}/v1/completions", json=body) as response:
            await response.read()

    async def drop():
        before, client = await server.engine.activity(), asyncio.create_task(request())
        while await server.engine.activity() == before:
            await asyncio.sleep(0.01)
        client.cancel()
        return await goes_quiet(server.engine)

    assert server.engine.run(drop())


def test_a_failed_rank_ends_streams_with_an_error_and_fails_health():
    with serve(fault="raise") as server:
        (event,) = server.events({"prompt": "a"})
        assert "rank 0 failed" in event["error"]["message"]
        assert server.send("GET", "/health")[0] == 503
        assert server.post({"prompt": "a"})[0] == 503


def test_a_key_guards_all_but_health_and_metrics_which_count_the_work():
    with serve(key="sésame") as server:
        body = json.dumps({"prompt": "abc", "max_tokens": 5, "stream": True})
        for key, status in ("", 401), ("sésam", 401), ("sésame", 200):
            headers = {"Authorization": f"Bearer {key}"}
            assert server.send("POST", "/v1/completions", body, headers=headers)[0] == status
        assert server.send("POST", "/tokenize", "{}")[0] == 401
        assert server.send("GET", "/health")[0] == 200
        families = text_string_to_metric_families(server.send("GET", "/metrics")[1])
    shown = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
    assert shown["bringup_responses_total", "401"] == 3
    assert shown["bringup_prompt_tokens_total",] == 3
    assert shown["bringup_generated_tokens_total",] == 5
    assert shown["bringup_time_to_first_token_seconds_count",] == 1
    assert shown["bringup_prompts",] == 0


def test_text_goes_to_tokens_and_back(server):
    text = "日本 a<|endoftext|>"
    reply = json.loads(server.send("POST", "/tokenize", json.dumps({"prompt": text}))[1])
    assert reply["count"] == len(reply["tokens"]) == 8
    back = server.send("POST", "/detokenize", json.dumps({"tokens": reply["tokens"]}))[1]
    assert json.loads(back) == {"prompt": text}
    assert server.send("POST", "/detokenize", '{"tokens": [-1]}')[0] == 400


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "messages: List should have at least 1"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "content must be text"),
        ([{"role": "user", "content": "a", "tool_calls": None}], "no chat template"),
    ],
)
def test_a_bad_chat_is_refused(server, messages, cause):
    status, text = server.send("POST", "/v1/chat/completions", json.dumps({"messages": messages}))
    assert status == 400 and cause in text


def test_a_port_in_use_is_named():
    with bind() as taken, pytest.raises(InputError, match="already in use"):
        bind(port=taken.getsockname()[1])
