import asyncio
import math
import subprocess
import sys
import time
from dataclasses import replace
from itertools import accumulate
from multiprocessing import resource_tracker

import psutil
import pytest

from bringup.errors import InputError
from bringup.runtime.config import EngineConfig, ModelSource
from bringup.runtime.engine import MOST_ROUNDS, Engine
from bringup.runtime.models import describe
from bringup.runtime.processes import EngineError, python_command
from bringup.runtime.query import Query
from bringup.runtime.request import Round, Sampling
from tests.fake_rank import EOS, MAX_LENGTH, RANDOM, VOCAB, fake_engine, goes_quiet

LONG = Sampling(MAX_LENGTH - 100)


@pytest.fixture(scope="module")
def engine():
    with fake_engine(ranks=2) as engine:
        yield engine


@pytest.fixture
def no_stray_process():
    resource_tracker.ensure_running()  # or the first progress bar would start it
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def test_a_batch_starts_in_one_step_and_is_shared_between_the_ranks(engine):
    before, seen = engine.run(engine.activity()), []
    queries = [Query([i, i + 1], Sampling(3)) for i in range(40)]
    completions = engine.generate(queries, lambda *progress: seen.append(progress))
    assert [c.tokens for c in completions] == [[i, i + 1, i] for i in range(40)]
    assert seen[-1] == (40, 40)
    after = engine.run(engine.activity())
    assert (after[0] - before[0], after[1] - before[1]) == (3, 120)


def test_requests_go_to_the_least_loaded_rank(engine):
    async def loads():
        with engine.submit([Query([1], LONG), Query([1], Sampling(1))]) as first:
            async for deltas in first:
                if any(delta.finish for delta in deltas):
                    with engine.submit([Query([1], LONG)]):
                        return list(engine._requests_on)

    assert engine.run(loads()) == [1, 1]
    assert engine.run(goes_quiet(engine))


def test_a_batch_larger_than_the_pipe_does_not_deadlock(engine):
    completions = engine.generate([Query([900] * 2000, Sampling(2))] * 600)
    assert [c.tokens for c in completions] == [[900, 900]] * 600


def test_eos_ends_a_completion_unless_ignored(engine):
    query = Query("hi<|endoftext|>", Sampling(5))
    ignoring = replace(query, ignore_eos=True)
    named = replace(ignoring, stop=("<|endoftext|>",))
    stopped, full, by_name = engine.generate([query, ignoring, named])
    assert (stopped.text, stopped.finish, stopped.tokens[-1]) == ("hi", "stop", EOS)
    assert (full.text, full.finish, len(full.tokens)) == ("hihi", "length", 5)
    assert by_name == stopped


def test_a_stop_string_aborts_the_request_on_its_rank(engine):
    (completion,) = engine.generate([Query("é1Q:2", LONG, stop=("Q:",))])
    assert (completion.text, completion.finish, len(completion.tokens)) == ("é1", "stop", 5)
    assert engine.run(goes_quiet(engine))


@pytest.mark.parametrize(
    ("prompt", "sampling", "cause"),
    [
        ("", {}, "prompt 2 of 2: the prompt is empty"),
        ([VOCAB], {}, "outside 0 to 999"),
        ([-1], {}, "outside 0 to 999"),
        ([1], {"max_tokens": MAX_LENGTH}, "exceed the limit"),
        ([1], {"max_tokens": 0}, "max_tokens"),
        ([1], {"temperature": math.nan}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"top_k": -2}, "top_k"),
    ],
)
def test_one_bad_query_starts_none(engine, prompt, sampling, cause):
    before = engine.run(engine.activity())
    with pytest.raises(InputError, match=cause):
        engine.generate([Query([1]), Query(prompt, Sampling(**sampling))])
    engine.run(asyncio.sleep(0.02))
    assert engine.run(engine.activity()) == before


def test_extreme_settings_reach_the_rank_in_range(engine):
    query = Query([1], Sampling(temperature=1e-300, top_k=10**30, seed=-1))
    expected = Sampling(seed=2**63 - 1, stop_tokens=frozenset({EOS}))
    assert query.rank_sampling(engine.tokenizer, VOCAB) == expected


@pytest.mark.parametrize("when", ["load", "step"])
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("raise", EngineError, "rank 1 failed: ZeroDivisionError"),
        ("refuse", InputError, "rank 1: no room for the cache"),
        ("die", EngineError, "rank 1 died: killed by SIGKILL"),
    ],
)
def test_a_failed_rank_fails_every_request(fault, when, error, message, no_stray_process):
    with pytest.raises(error, match=message), fake_engine(2, fault=fault, when=when) as engine:
        with pytest.raises(error, match=message):
            engine.generate([Query([1], LONG)] * 2)
        engine.generate([Query([1])])


@pytest.mark.parametrize("fault", ["hang", "freeze"])
def test_a_stalled_rank_is_named_with_every_ranks_stack(fault, no_stray_process):
    engine = fake_engine(2, fault=fault, stall_seconds=1, lockstep=True)
    message = "stalled for 1 s: rank 1 in planning a step; waiting: rank 0 in dispatch"
    with pytest.raises(EngineError, match=message) as failure, engine:
        engine.generate([Query([1], LONG)] * 2)
    first, second = failure.value.__notes__[0].split("rank 1, last in planning a step")
    assert "rank 0, last in dispatch" in first
    assert "fake_rank.py" in first and "fake_rank.py" in second


def test_idle_ranks_are_no_stall(no_stray_process):
    with fake_engine(2, stall_seconds=1) as engine:
        engine.run(asyncio.sleep(2.5))
        assert engine.generate([Query([1], Sampling(2))])[0].tokens == [1, 1]


def test_a_long_run_keeps_few_rounds_but_every_move():
    engine, steps = fake_engine(), 3 * MOST_ROUNDS
    for step in range(1, steps + 1):
        engine._receive(0, Round(step, balance=1.5, slots_moved=2))
    ends, balances, moved = zip(*engine.rounds, strict=True)
    assert len(ends) <= MOST_ROUNDS and ends[-1] == steps and set(balances) == {1.5}
    assert list(accumulate(moved)) == [2 * step for step in ends]


def test_a_missing_tokenizer_stops_the_loading_ranks(tmp_path, no_stray_process):
    engine = fake_engine(model=replace(RANDOM, weights=tmp_path), fault="hang", when="load")
    with pytest.raises(InputError, match="tokenizer"), engine:
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's parent-death signal")
def test_stuck_ranks_die_with_an_engine_that_is_killed():
    script = """
import asyncio, sys
from bringup.runtime.query import Query
from tests.fake_rank import fake_engine
async def stick():
    with engine.submit([Query([1])] * 2):
        await asyncio.sleep(0.3)
        print("torch" in sys.modules, flush=True)
        await engine.watch()
with fake_engine(2, fault="hang") as engine:
    engine.run(stick())
"""
    _, environment = python_command("")
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as parent:
        imported_torch = parent.stdout.readline()
        ranks = psutil.Process(parent.pid).children()
        parent.kill()
        parent.communicate(timeout=30)  # the ranks hold the pipe open for as long as they live
    assert len(ranks) == 2
    assert imported_torch == b"False\n"


def test_real_ranks_complete_text_as_transformers_does(tmp_path, no_stray_process):
    import torch

    from tests.tiny import save_tiny

    model = save_tiny("granite", tmp_path)
    source = ModelSource(describe(model.config.to_dict()), tmp_path)
    prompts = ["One", "Grüße aus Köln", "2 + 2 ="]
    with Engine(EngineConfig(source, ranks=2, dtype="float32", cache_tokens=4096)) as engine:
        completions = engine.generate([Query(prompt, Sampling(8)) for prompt in prompts])
        assert engine.run(engine.activity()).active_slots > 0
    for prompt, completion in zip(prompts, completions, strict=True):
        ids = engine.tokenizer.encode(prompt)
        expected = model.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)
        assert completion.tokens == expected[0, len(ids) :].tolist()


def test_start_up_time_leaves_out_the_slowest_ranks_weights():
    began = time.monotonic()
    with fake_engine(ranks=2, load_seconds=0.3) as engine:
        assert engine.info.weights_seconds == 0.3
        assert 0 < engine.startup_seconds <= time.monotonic() - began - 0.3
