"""The stages that use an engine, on ranks that repeat their prompts."""

import asyncio
import json
import signal
from dataclasses import replace
from types import SimpleNamespace

import aiohttp
import pytest

from bringup.errors import InputError
from bringup.pipeline.engines.settings import EngineSettings
from bringup.pipeline.stage import Context
from bringup.pipeline.stages.bench import Bench
from bringup.pipeline.stages.gsm8k import Gsm8k
from bringup.pipeline.stages.infer import Infer
from bringup.pipeline.stages.serve import Serve
from bringup.runtime.processes import EngineError
from bringup.runtime.query import Completion
from tests.fake_rank import ARCHITECTURE, fake_engine

SETUP = SimpleNamespace(
    name="echo",
    architecture=ARCHITECTURE,
    random_weights=True,
    max_length=600,
    engine=EngineSettings(),
    is_local=True,
)


@pytest.fixture(scope="module")
def engine():
    with fake_engine(ranks=2) as engine:
        yield engine


@pytest.fixture
def context(engine, tmp_path):
    return Context(SETUP, tmp_path, {}, lambda *_: None, print, lambda: engine)


def rows(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_infer_completes_each_prompt_in_order(context, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("12\né.x\n")
    metrics = Infer(str(prompts), max_tokens=5, stop=["."]).run(context)
    written = [(r["completion"], r["finish_reason"]) for r in rows(tmp_path / "completions.jsonl")]
    assert written == [("12121", "length"), ("é", "stop")]
    assert (metrics["input_tokens"], metrics["output_tokens"]) == (6, 8)


def test_bench_reports_the_slower_of_two_runs_and_what_it_ran_on(context, tmp_path):
    metrics = Bench(concurrency=1, requests=6, output_tokens=20, repeats=2).run(context)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (12, 120)
    assert metrics["output_throughput"] == min(result["output_throughputs"])
    assert set(Bench.headline) - set(metrics) == {"request_goodput"}
    assert metrics["mean_active_experts"] == 1  # the fake's slots are its running requests
    assert (result["engine"]["kernels"], result["random_weights"]) == ("fake", True)


def test_a_ladder_sends_each_prompt_of_a_file_once(context, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("".join(f"{'x' * n}\n" for n in range(1, 13)))
    bench = Bench(2, 4, output_tokens=3, repeats=1, prompts=str(file), ladder=[1, 3])
    with pytest.raises(InputError, match=r"has 12 different prompts, .* take 18"):
        bench.check(SETUP)
    bench = replace(bench, warmup_requests=0, request_rate=200, goodput={"e2el": 1e6})
    bench.check(SETUP)
    metrics = bench.run(context)
    points = "c1/", "", "c3/"
    assert [metrics[f"{point}completed"] for point in points] == [2, 4, 6]
    assert sum(metrics[f"{point}total_input_tokens"] for point in points) == sum(range(1, 13))
    assert metrics["request_goodput"] == metrics["request_throughput"]
    assert json.loads((tmp_path / "result_c3.json").read_text())["request_rate"] == 200


def test_bench_blames_the_rank_that_failed(context):
    with fake_engine(fault="die") as broken, pytest.raises(EngineError, match="rank 0 died"):
        Bench(concurrency=2).run(replace(context, start_engine=lambda: broken))


def test_gsm8k_reports_both_verdicts_and_the_share_cut_off(context, engine, tmp_path, monkeypatch):
    answers = [(" So\n#### 63", "stop"), (" $104.", "stop"), (" 14", "stop"), (" 3 +", "length")]
    completions = [Completion(text, [1], finish, 1, 1) for text, finish in answers]
    monkeypatch.setattr(engine, "generate", lambda *_: completions)
    metrics = Gsm8k(data="sample", limit=4).run(context)
    assert [metrics[name] for name in Gsm8k.headline] == [0.25, 0.75, 0.25, 4]
    samples = rows(tmp_path / "samples.jsonl")
    verdicts = [(row["doc_id"], row["strict_match"], row["flexible_extract"]) for row in samples]
    assert verdicts == [(0, 1, 1), (1, 0, 1), (2, 0, 1), (3, 0, 0)]
    assert list(json.loads((tmp_path / "results.json").read_text())["results"]) == ["sample"]


def test_fewer_shots_give_a_score_of_another_name(context, engine, tmp_path, monkeypatch):
    asked = []
    answer = [Completion("#### 63", [1], "stop", 1, 1)]
    monkeypatch.setattr(engine, "generate", lambda queries, *_: asked.extend(queries) or answer)
    Gsm8k(data="sample", limit=1, shots=2).run(context)
    assert engine.tokenizer.decode(asked[0].prompt).count("Question:") == 3
    assert list(json.loads((tmp_path / "results.json").read_text())["results"]) == ["sample_2shot"]


def test_serve_answers_until_interrupted(context):
    statuses, tasks = [], []

    async def visit(url):
        async with aiohttp.request("GET", f"{url}/models") as response:
            statuses.append(response.status)
        signal.raise_signal(signal.SIGINT)

    def say(line):
        tasks.append(asyncio.create_task(visit(line.split(" at ")[1].split(";")[0])))

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    assert Serve(port=0).run(replace(context, say=say)) == {}
    signal.signal(signal.SIGINT, previous)
    assert statuses == [200]


@pytest.mark.parametrize(
    ("stage", "cause"),
    [
        (Bench(concurrency=0), "bench: concurrency"),
        (Bench(top_p=2), "bench: top_p"),
        (Bench(input_tokens=89), "601, over the limit of 600"),
        (Bench(ladder=[0]), "bench: concurrency"),
        (Bench(goodput={"itl": 5}), "goodput takes"),
        (Gsm8k(protocol="cot"), "gsm8k.protocol"),
        (Gsm8k(data="nowhere"), "nowhere is no folder"),
        (Gsm8k(limit=0), "gsm8k.limit"),
        (Gsm8k(shots=6), "gsm8k.shots"),
        (Infer(max_tokens=0), "infer: max_tokens"),
        (Serve(port=70_000), "port 70000"),
    ],
)
def test_bad_settings_are_refused_before_an_engine_starts(stage, cause):
    with pytest.raises(InputError, match=cause):
        stage.check(SETUP)
