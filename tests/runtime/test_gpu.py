"""Whole models on the Triton path, at full width, against transformers. Weights are random."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from bringup.runtime.config import EngineConfig, ModelSource, RandomWeights
from bringup.runtime.eplb.planner import plan
from bringup.runtime.models import describe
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
from tests.tracing import on_ranks, random_prompts, restless, trace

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


@pytest.mark.parametrize("experts", ["fp8", "nvfp4"])
def test_quantised_models_match_the_references(experts):
    model = describe(FULL_WIDTH["qwen3_5"]().to_dict())
    source = ModelSource(model, RandomWeights(formats={"expert": experts, "projection": "fp8"}))
    ours = trace(EngineConfig(source, **LIMITS), PROMPTS[:7], new_tokens=20)
    prompts = [each.tokens[:-1] for each in ours]
    exact = trace(EngineConfig(source, dtype="float32", **LIMITS), prompts, new_tokens=1)
    error = relative_error(*([each.logits for each in traces] for traces in (ours, exact)))
    print(f"{experts} experts: {error:.4f}")
    assert error < 0.02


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
