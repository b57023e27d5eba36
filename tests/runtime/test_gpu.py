"""Whole models on the Triton path, at full width, against transformers. Weights are random."""

import gc
from collections import defaultdict
from dataclasses import replace
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from bringup.kernels.sizes import JOURNAL
from bringup.runtime.config import EngineConfig, ModelSource, RandomWeights
from bringup.runtime.eplb.planner import plan
from bringup.runtime.models import describe
from bringup.runtime.request import Sampling
from bringup.runtime.weights import _Seeded
from tests.checkpoints import architecture_of
from tests.kernels.harness import needs_gpu
from tests.tiny import (
    FAMILIES,
    deepseek_v3_config,
    gpt_oss_config,
    granite_config,
    qwen3_5_config,
    qwen3_config,
    randomize,
    weights_of,
)
from tests.tracing import Part, on_ranks, random_prompts, restless, trace, tracing

pytestmark = needs_gpu
ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
FULL_WIDTH = {
    "qwen3_5": lambda: qwen3_5_config(
        vocab_size=8192,
        hidden_size=2048,
        num_hidden_layers=4,
        layer_types=[*["linear_attention"] * 3, "full_attention"],
        num_attention_heads=16,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=32,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
        rope_parameters=ROPE | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
    ),
    "qwen3": lambda: qwen3_config(
        hidden_size=2048,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    "deepseek_v3": lambda: deepseek_v3_config(
        hidden_size=7168,
        num_hidden_layers=2,
        num_attention_heads=128,
        num_key_value_heads=128,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        intermediate_size=18432,
        moe_intermediate_size=2048,
        n_routed_experts=32,
        n_group=8,
        topk_group=4,
        num_experts_per_tok=8,
    ),
    "gpt_oss": lambda: gpt_oss_config(
        hidden_size=2880,
        intermediate_size=2880,
        num_attention_heads=64,
        num_key_value_heads=8,
        head_dim=64,
        num_local_experts=8,
        num_experts_per_tok=4,
        sliding_window=128,
        swiglu_limit=7.0,
    ),
    "granite": lambda: granite_config(
        hidden_size=1024,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_local_experts=32,
        num_experts_per_tok=8,
    ),
}
# One step too large for a graph, then graphs that mix prompts with decoding, then decoding alone.
PROMPTS = random_prompts([1, 2, 63, 64, 65, 2500, 300, *[7] * 20], 256)
LIMITS = {"device": "cuda", "max_sequences": 16, "max_step_tokens": 2304, "cache_tokens": 8192}
MIXER_GAINS = {"out_proj": 3, "o_proj": 8}  # DeltaNet's output, and attention's
# Of a position's logits. The bf16 references have 0.03 and 0.06; a stale state has 0.1 and 0.24.
MEAN_ERROR, WORST_ERROR = 0.05, 0.12


def relative_error(actual, expected):
    return (
        (torch.cat(actual).float() - torch.cat(expected)).norm() / torch.cat(expected).norm()
    ).item()


@pytest.mark.parametrize("family", FULL_WIDTH)
@torch.no_grad()
def test_bf16_is_about_as_close_to_fp32_as_transformers_own(family, tmp_path):
    with torch.device("cuda"):
        oracle = randomize(FAMILIES[family][0](FULL_WIDTH[family]()).float())
    oracle.config.save_pretrained(tmp_path)
    tensors = {name: weight.bfloat16().cpu() for name, weight in weights_of(oracle).items()}
    save_file(tensors, tmp_path / "model.safetensors")
    config = EngineConfig(ModelSource(architecture_of(tmp_path), tmp_path), **LIMITS)
    traces = trace(config, PROMPTS, new_tokens=20)[:9]

    def logits_of(model):
        return [model(torch.tensor([each.tokens[:-1]]).cuda()).logits[0] for each in traces]

    exact, ours = logits_of(oracle), [each.logits for each in traces]
    for weight in oracle.parameters():  # not the buffers: rotary frequencies load as fp32
        weight.data = weight.data.bfloat16()
    theirs = logits_of(oracle)
    for part, rows in {"prefill": slice(-19), "decode": slice(-19, None)}.items():
        errors = [
            relative_error([x[rows] for x in logits], [x[rows] for x in exact])
            for logits in (ours, theirs)
        ]
        print(f"{family} {part}: ours {errors[0]:.4f}, transformers in bf16 {errors[1]:.4f}")
        assert errors[0] <= 2 * errors[1]


class Revealing(_Seeded):
    """Plain seeded weights hide a wrong cache: their mixers add little, and forget in a few steps.

    Each matrix is quantised once, for both the engine and its reference.
    """

    def __init__(self, *args):
        super().__init__(*args)
        self._matrices = {}

    def tensor(self, weight):
        values = super().tensor(weight)
        if weight.name.endswith("A_log"):
            return torch.linspace(-8, 0, len(values)).to(values)  # memories of 1 to 3,000 steps
        return values * MIXER_GAINS.get(weight.name.split(".")[-2], 1)

    def matrix(self, weight):
        if weight not in self._matrices:
            self._matrices[weight] = super().matrix(weight)
        return self._matrices[weight]


class Served(NamedTuple):
    named: dict[str, int]  # the requests that play a role
    steps: list[list[Part]]
    errors: list[torch.Tensor]  # for each request, the relative error of each position's logits

    def parts(self, request):
        return [part for step in self.steps for part in step if part.request == request]

    def assert_close(self, request, rows=slice(None)):
        assert_small(self.errors[request][rows], f"request {request}")


def assert_small(errors, where):
    mean, worst = errors.mean().item(), errors.max().item()
    assert mean < MEAN_ERROR and worst < WORST_ERROR, where


def serve_eventfully(tracer):
    """Written for LIMITS. Returns the requests that play a role."""
    seeds, named = count(), {}

    def add(length, new_tokens):
        seed = next(seeds)  # greedy decoding would soon repeat a few tokens
        prompt = random_prompts([length], 256, seed)[0]
        return tracer.add(prompt, Sampling(new_tokens, temperature=1.0, seed=seed))

    # More than there are slots. They end one by one, so the batch takes every size.
    for number, prompt in enumerate(PROMPTS):
        add(len(prompt), 10 + 2 * number)
    tracer.finish()

    # These outgrow the cache together, and decode beside all that follows.
    named["oldest"], *_, named["youngest"] = (add(2 + 5 * n, 1001) for n in range(9))
    for role, length, steps in ("prefill", 2500, 1), ("decode", 70, JOURNAL + 4):
        named[f"aborted in {role}"] = aborted = add(length, 100)
        for _ in range(steps):
            tracer.step()
        tracer.rank.abort(aborted)
        named[f"heir of {role}"] = add(1, 30)
        tracer.step()
    tracer.finish()
    return named


@pytest.fixture(scope="module", params=["fp8", "nvfp4"])
def served(request):
    """One run of one engine for each format of the experts, against the fp32 references."""
    model = describe(FULL_WIDTH["qwen3_5"]().to_dict())
    model = replace(model, mixers=model.mixers[1:])
    recipe = RandomWeights(formats={"expert": request.param, "projection": "fp8"})
    config = EngineConfig(ModelSource(model, recipe), **LIMITS)
    weights = Revealing(recipe, model, torch.device(config.device))
    with patch("bringup.runtime.rank.open_weights", lambda *_: weights):
        with tracing(config) as tracer:
            named = serve_eventfully(tracer)
        ours, steps = tracer.traces(), tracer.steps
        del tracer
        gc.collect()  # or its graphs could be destroyed during a later capture
        exact = trace(replace(config, dtype="float32"), [each.tokens[:-1] for each in ours], 1)
    errors = [
        ((own.logits - other.logits).norm(dim=1) / other.logits.norm(dim=1)).cpu()
        for own, other in zip(ours, exact, strict=True)
    ]
    mean, worst = max(each.mean() for each in errors), torch.cat(errors).max()
    print(f"{request.param} experts: worst sequence {mean:.4f}, worst position {worst:.4f}")
    return Served(named, steps, errors)


def test_quantised_models_match_the_references_in_every_sequence(served):
    for request in range(len(served.errors)):
        served.assert_close(request)


def test_1000_decode_steps_do_not_drift(served):
    oldest = served.named["oldest"]
    assert [part.decodes for part in served.parts(oldest)] == [False] + [True] * 1000
    served.assert_close(oldest, slice(-100, None))
    early, late = served.errors[oldest][-1000:-800].mean(), served.errors[oldest][-100:].mean()
    print(f"first 200 steps {early:.4f}, last 100 {late:.4f}")
    assert late < 1.5 * early


def test_every_batch_size_matches(served):
    by_size = defaultdict(list)
    for step in served.steps:
        if step and all(part.decodes for part in step):
            # Slices, since an aborted request has no error for the step that was in flight.
            by_size[len(step)] += (served.errors[p.request][p.start :][:1] for p in step)
    assert sorted(by_size) == list(range(1, LIMITS["max_sequences"] + 1))
    for size, errors in by_size.items():
        assert_small(torch.cat(errors), f"{size} sequences")


def test_a_reused_slot_keeps_nothing_of_its_last_sequence(served):
    firsts = [served.parts(request)[0] for request in range(len(PROMPTS))]
    heirs = [new for n, new in enumerate(firsts) if new.slot in {old.slot for old in firsts[:n]}]
    assert len(heirs) == len(PROMPTS) - LIMITS["max_sequences"]
    for heir in heirs:
        served.assert_close(heir.request, slice(JOURNAL * 2))


@pytest.mark.parametrize("during", ["prefill", "decode"])
def test_an_aborted_sequence_leaves_nothing_in_its_slot(served, during):
    aborted, heir = served.named[f"aborted in {during}"], served.named[f"heir of {during}"]
    first, *rest = served.parts(aborted)
    if during == "prefill":
        assert first.rows < 2500 and not rest
    else:  # with a journal that is partly full
        assert 0 < len(rest) < 99 and len(rest) % JOURNAL and all(part.decodes for part in rest)
    assert served.parts(heir)[0].slot == first.slot
    served.assert_close(aborted)
    served.assert_close(heir, slice(JOURNAL * 2))


def test_a_preempted_sequence_resumes_as_if_it_had_not_been(served):
    youngest = served.named["youngest"]
    first, again = (part for part in served.parts(youngest) if part.start == 0)
    assert first.rows < again.rows < len(served.errors[youngest]) == first.rows + 1000
    served.assert_close(youngest, slice(again.rows, None))


def _trace_restlessly(index, folder, configs):
    results = []
    for number, config in enumerate(configs):
        prompts = PROMPTS[:7][index::3] * (index < 3)  # the last rank has no requests
        with restless() as switches:
            results.append(trace(config, prompts, 12, index, folder / f"rendezvous{number}"))
        assert len(switches) > 10
        gc.collect()  # or the last graphs could be destroyed during a capture
    return results


def test_four_ranks_on_one_gpu_that_rebalance_at_every_step_match_one_rank(tmp_path):
    """Through the one-sided exchange, in CUDA graphs and outside them."""
    model = describe(FULL_WIDTH["qwen3_5"]().to_dict())
    model = replace(model, mixers=model.mixers[2:], moe=replace(model.moe, experts=32))
    formats = [{"expert": name, "projection": "fp8"} for name in ("bf16", "fp8", "nvfp4", "mxfp4")]
    alone = [EngineConfig(ModelSource(model, RandomWeights(0, f)), **LIMITS) for f in formats]
    placement = plan(np.ones((model.layers, 32)), slots=40, ranks=4)
    shared = {"ranks": 4, "placement": placement, "layer_updates_per_iter": 2, "share_gpu": True}
    configs = [replace(config, stall_seconds=40, **shared) for config in alone]
    by_rank = on_ranks(_trace_restlessly, 4, tmp_path, configs)
    for config, *results in zip(alone, *by_rank, strict=True):
        ours = [each for traces in results for each in traces]
        exact = trace(config, [each.tokens[:-1] for each in ours], new_tokens=1)
        error = relative_error(*([each.logits for each in traces] for traces in (ours, exact)))
        print(f"{config.model.weights.formats['expert']} on four ranks: {error:.4f}")
        assert error < 0.02
