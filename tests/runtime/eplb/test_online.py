"""Rebalancing on real ranks. Expert weights are random, so each has scales of its own."""

import itertools
import threading
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bringup.runtime.config import EngineConfig, ModelSource
from bringup.runtime.eplb import online
from bringup.runtime.eplb.placement import Placement
from bringup.runtime.eplb.planner import plan
from bringup.runtime.eplb.replicas import replica_tables
from bringup.runtime.layers import moe
from bringup.runtime.rank import Rank
from bringup.runtime.record import record
from bringup.runtime.request import Request, Sampling
from tests.checkpoints import MIXED, architecture_of, converted
from tests.tiny import END
from tests.tracing import on_ranks, random_prompts, restless, trace

PROMPTS = random_prompts([1, 2, 70, 9, 5], END)
SKEWED = [7] * 32
ONLINE = {"layer_updates_per_iter": 2, "window_tokens": 1}


def config_of(folder, **settings):
    model = ModelSource(architecture_of(folder), folder)
    return EngineConfig(model, dtype="float32", cache_tokens=1024, max_step_tokens=32, **settings)


def spread(config, ranks, slots):
    sizes = config.model.architecture
    load = np.random.default_rng(0).zipf(1.5, (sizes.layers, sizes.moe.experts))
    return replace(config, ranks=ranks, placement=plan(load, slots, ranks), **ONLINE)


def _trace_restlessly(index, folder, configs):
    results = []
    for number, config in enumerate(configs):
        # The last rank has no requests. Steps of 32 rows take turns, and smaller ones do not.
        prompts = PROMPTS[index :: config.ranks - 1] * (index < config.ranks - 1)
        with restless() as switches, patch.object(moe, "TURNS_FROM_TOKENS", 10):
            traces = trace(config, prompts, 6, index, folder / f"rendezvous{number}")
        results.append((traces, len(switches)))
    return results


def test_rebalancing_at_every_step_gives_one_ranks_logits_in_every_format(
    qwen, granite, gpt_oss, tmp_path
):
    mxfp4 = gpt_oss[2]  # which has biases too
    nvfp4 = converted(qwen.fused, tmp_path / "nvfp4", MIXED)
    alone = [config_of(folder) for folder in (qwen.split, granite.fp8, nvfp4, mxfp4)]
    configs = [spread(config, 3, slots) for config, slots in zip(alone, (12, 15) * 2, strict=True)]
    by_rank = on_ranks(_trace_restlessly, 3, tmp_path, configs)
    for config, *results in zip(alone, *by_rank, strict=True):
        expected = trace(config, PROMPTS, 6)
        for index, (traces, switches) in enumerate(results[:2]):
            assert switches >= 8
            for actual, exact in zip(traces, expected[index::2], strict=True):
                torch.testing.assert_close(actual.logits, exact.logits, rtol=0, atol=1e-4)


def _serve_skewed_traffic(index, folder, config):
    """One rank reads slowly. Notes the routing tables after every step."""
    prepare = moe.Moe.prepare

    def slowly(self, *args):
        time.sleep(0.05 * index)
        return prepare(self, *args)

    tables = []
    with patch.object(moe.Moe, "prepare", slowly):
        rank = Rank(config, index, folder / "rendezvous", lambda done, total: None)
        rounds = []
        while len(rounds) < 8:
            rank.add(Request(len(tables), SKEWED, Sampling(1)))
            rank.step()
            tables.append([block.moe.router.replicas.tolist() for block in rank.model.blocks])
            rounds += rank.take_rounds()
        rank.close()
    return tables, rounds


def _stall_a_transfer(index, folder, config):
    """An hour passes before each look at the thread, as if the job had been suspended."""
    planning, release, hours = threading.Event(), threading.Event(), itertools.count(3600, 3600)

    def replan(load, live):
        planning.set()
        if index:
            release.wait()
        return live

    with patch.object(online, "replan", replan):
        rank = Rank(config, index, folder / "stalled", lambda done, total: None)
        rank.add(Request(0, [7], Sampling(3)))
        tokens = [token for _ in range(3) for token in rank.step()]
        planning.wait()
        if not index:
            rank._rebalancer._work.result()
        clock, looks = SimpleNamespace(monotonic=lambda: time.monotonic() + next(hours)), 0
        try:
            with patch.object(online, "time", clock):
                while rank._rebalancer.is_busy():
                    looks += 1
            return len(tokens), None, looks
        except TimeoutError as error:
            return len(tokens), str(error), looks
        finally:
            release.set()
            rank.close()


def _both(index, folder, config):
    stalled = _stall_a_transfer(index, folder, config)
    return _serve_skewed_traffic(index, folder, config), stalled


@pytest.fixture(scope="module")
def two_ranks(granite, tmp_path_factory):
    config = config_of(granite.fused, ranks=2, layer_updates_per_iter=1, window_tokens=64)
    hottest = np.argsort(-record(config.model, [SKEWED], "cpu", lambda done, total: None).load)
    lopsided = np.hstack((hottest[:, :7], hottest[:, 3:]))  # only rank 0 has the top three
    config = replace(config, placement=Placement(lopsided, ranks=2))
    return list(zip(*on_ranks(_both, 2, tmp_path_factory.mktemp("two"), config), strict=True))


def test_ranks_switch_in_the_same_step_however_slow_one_is(two_ranks):
    (tables, rounds), (other_tables, other_rounds) = two_ranks[0]
    assert tables == other_tables and rounds == other_rounds
    changed = [sum(map(list.__ne__, *pair)) for pair in itertools.pairwise(tables)]
    assert max(changed) == 1  # layers in one step


def test_the_balance_recovers_and_then_nothing_moves(two_ranks):
    first, *_, last = two_ranks[0][0][1]
    assert first.balance > 1.9 and first.slots_moved > 0
    assert last.balance < 1.02 and last.slots_moved == 0


def test_a_stalled_transfer_holds_up_no_step_and_then_fails_on_its_own_rank(two_ranks):
    (tokens, error, _), (slow_tokens, slow_error, _) = two_ranks[1]
    assert (tokens, slow_tokens, error) == (3, 3, None)
    assert slow_error == "rebalancing has been planning layer 0 for over 120 s"


def test_a_job_that_was_suspended_during_a_transfer_has_not_stalled(two_ranks):
    *_, looks = two_ranks[1][1]
    assert looks > 1


@given(st.integers(0, 999), st.integers(1, 8), st.integers(8, 40), st.integers(0, 3))
def test_the_tables_list_each_slot_under_its_expert(seed, ranks, experts, spares):
    slots = min(-(-experts // ranks) + spares, experts) * ranks
    load = np.random.default_rng(seed).zipf(1.5, (1, experts))
    (held,) = plan(load, slots, ranks).experts
    replicas, counts = replica_tables(held, ranks)
    assert replicas.shape == (experts, ranks)
    for expert, (own, count) in enumerate(zip(replicas, counts, strict=True)):
        assert sorted(own[:count]) == np.flatnonzero(held == expert).tolist()


def test_first_replicas_are_spread_evenly():
    replicas, _ = replica_tables(np.array([0, 1, 2, 3, 0, 1, 4, 5, 0, 1, 2, 3]), ranks=3)
    assert np.bincount(replicas[:, 0] // 4).tolist() == [2, 2, 2]
