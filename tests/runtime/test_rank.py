"""Whole models in fp32 against transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from bringup.errors import InputError
from bringup.runtime.cache import Capacity
from bringup.runtime.capacity import cache_bytes
from bringup.runtime.config import EngineConfig, ModelSource, RandomWeights
from bringup.runtime.eplb.planner import plan
from bringup.runtime.rank import Rank
from bringup.runtime.request import Request, Sampling
from tests.checkpoints import FP8, architecture_of, rewrite
from tests.tiny import END
from tests.tracing import on_ranks, random_prompts, trace

PROMPTS = random_prompts([1, 2, 70, 131, 5], END)
SPLITS = {"whole": 512, "chunked": 65, "at_chunks": 64, "odd": 7, "token_by_token": 1}


def config_of(folder, **settings):
    model = ModelSource(architecture_of(folder), folder)
    return EngineConfig(model, **{"dtype": "float32", "cache_tokens": 2048} | settings)


@torch.no_grad()
def assert_matches(traces, oracle):
    for tokens, logits, _ in traces:
        expected = oracle(torch.tensor([tokens[:-1]])).logits[0]
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4 * expected.abs().max())
        assert tokens[-1] == expected[-1].argmax()


@pytest.mark.parametrize("layout", ["fused", "split"])
@pytest.mark.parametrize("split", SPLITS)
def test_logits_match_transformers(saved, layout, split):
    config = config_of(getattr(saved, layout), max_step_tokens=SPLITS[split])
    assert_matches(trace(config, PROMPTS, new_tokens=5), saved.model)


def _trace_on_rank(index, folder, configs):
    prompts = PROMPTS[index::2]  # unequal, so one rank goes on serving the other's tokens
    return [
        trace(config, prompts, 5, index, folder / f"rendezvous{number}")
        for number, config in enumerate(configs)
    ]


def test_two_ranks_match_transformers(qwen, granite, tmp_path):
    configs, oracles = [], []
    for saved in (qwen, granite):
        load = np.random.default_rng(0).zipf(1.5, (architecture_of(saved.fused).layers, 10))
        layouts = {saved.fused: plan(load, 14, ranks=2), saved.split: None}
        for folder, placement in layouts.items():
            for split in ("whole", "chunked", "token_by_token"):
                settings = {"placement": placement, "max_step_tokens": SPLITS[split]}
                configs.append(config_of(folder, ranks=2, **settings))
                oracles.append(saved.model)
    for results in on_ranks(_trace_on_rank, 2, tmp_path, configs):
        for traces, oracle in zip(results, oracles, strict=True):
            assert_matches(traces, oracle)


def test_a_preempted_sequence_resumes_as_if_it_had_not_been(saved):
    prompts = random_prompts([60, 60, 60], END)
    traces = trace(config_of(saved.fused, cache_tokens=5 * 64), prompts, new_tokens=12)
    assert max(each.prefills for each in traces) > 1
    assert_matches(traces, saved.model)


def test_a_reused_slot_keeps_nothing_of_its_last_sequence(saved):
    assert_matches(trace(config_of(saved.fused, max_sequences=1), PROMPTS, 3), saved.model)


def test_fp8_weights_run_as_their_decoded_values(saved, tmp_path):
    def decode(tensors):
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            scales = tensors.pop(name).repeat_interleave(128, -1).repeat_interleave(128, -2)
            codes = tensors[weight := name.removesuffix("_scale_inv")]
            tensors[weight] = codes.float() * scales[..., : codes.shape[-2], :]

    decoded = rewrite(saved.fp8, tmp_path / "decoded", decode, quantization_config=None)
    (fp8,), (plain,) = (trace(config_of(f), PROMPTS[2:3], 1) for f in (saved.fp8, decoded))
    assert torch.equal(fp8.logits, plain.logits)


def test_random_weights_depend_on_the_seed_alone(qwen):
    def logits(seed):
        model = ModelSource(architecture_of(qwen.fused), RandomWeights(seed, FP8))
        return trace(replace(config_of(qwen.fused), model=model), PROMPTS[4:], 1)[0].logits

    assert torch.equal(logits(seed=1), logits(seed=1))
    assert not torch.allclose(logits(seed=1), logits(seed=2))


def generate(folder, requests):
    rank = Rank(config_of(folder), 0, None, lambda done, total: None)
    for request in requests:
        rank.add(request)
    tokens = rank.step()
    while not rank.idle:
        tokens += rank.step()
    return tokens, rank


def test_a_seeded_request_does_not_depend_on_its_neighbours(granite):
    seeded = Request(0, PROMPTS[4], Sampling(20, temperature=1.0, seed=7))
    other = Request(1, PROMPTS[2], Sampling(9, temperature=1.0))
    alone, _ = generate(granite.fused, [seeded])
    among, _ = generate(granite.fused, [other, seeded])
    assert [token for token in among if token.request == 0] == alone
    assert len({token.id for token in alone}) > 10


def test_activity_counts_the_experts_of_decode_steps(granite):
    _, rank = generate(granite.fused, [Request(0, PROMPTS[2], Sampling(6))])
    assert rank.activity() == (5 * 2, 5 * 2 * 3)  # 5 decodes, 2 layers, top 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_caches_are_sized_as_they_are_allocated(saved, dtype):
    config = config_of(saved.fused, dtype=dtype)
    model = Rank(config, 0, None, lambda done, total: None).model
    for capacity, expected in zip(
        (Capacity(1, 0), Capacity(0, 1)), cache_bytes(config), strict=True
    ):
        assert (
            sum(t.nbytes for cache in model.allocate(capacity, "meta") for t in cache) == expected
        )


def test_a_cache_that_cannot_fit_is_refused(granite):
    with pytest.raises(InputError, match="cache_tokens is 1000000000000, but only"):
        Rank(config_of(granite.fused, cache_tokens=10**12), 0, None, lambda done, total: None)
