"""DeepSeek-V3 against transformers: the model, and its checkpoints."""

import copy

import numpy as np
import pytest
import torch
import transformers
from transformers.integrations import finegrained_fp8
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as modeling

from bringup.errors import InputError
from bringup.runtime.cache import Capacity
from bringup.runtime.capacity import cache_bytes
from bringup.runtime.checkpoint.convert import convert
from bringup.runtime.checkpoint.files import audit, read_config
from bringup.runtime.checkpoint.plan import plan_conversion
from bringup.runtime.config import ModelSource
from bringup.runtime.eplb.planner import plan
from bringup.runtime.layers.rotary import rotary_table
from bringup.runtime.models import describe
from bringup.runtime.rank import Rank
from bringup.runtime.record import record
from tests.checkpoints import (
    BF16,
    DEEPSEEK_V3,
    FP8,
    MIXED,
    architecture_of,
    converted,
    rewrite,
    tensors_of,
)
from tests.runtime.test_rank import PROMPTS, SPLITS, assert_matches, config_of
from tests.tiny import save_tiny
from tests.tracing import on_ranks, restless, trace

ATTENTION = "model.layers.1.self_attn"


def add_mtp(tensors):
    """As in the release: one more layer, numbered on, with some tensors of its own."""
    last = {name: tensor for name, tensor in tensors.items() if ".layers.2." in name}
    tensors |= {name.replace(".2.", ".3.", 1): tensor.clone() for name, tensor in last.items()}
    tensors["model.layers.3.eh_proj.weight"] = torch.ones(128, 256).bfloat16()


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    root = tmp_path_factory.mktemp("deepseek")
    model = save_tiny("deepseek_v3", root / "plain", fused=False)
    auto_map = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    return model, rewrite(root / "plain", root / "release", add_mtp, auto_map=auto_map)


@pytest.mark.parametrize("split", SPLITS)
def test_logits_match_transformers(deepseek, split):
    model, folder = deepseek
    assert_matches(trace(config_of(folder, max_step_tokens=SPLITS[split]), PROMPTS, 5), model)


def _trace_restlessly(index, folder, config):
    with restless():
        return trace(config, PROMPTS[index::2], 5, index, folder / "rendezvous")


def test_two_ranks_that_keep_rebalancing_match_transformers(deepseek, tmp_path):
    model, folder = deepseek
    placement = plan(np.random.default_rng(0).zipf(1.5, (2, 12)), 16, ranks=2)
    config = config_of(folder, ranks=2, placement=placement, layer_updates_per_iter=1)
    for traces in on_ranks(_trace_restlessly, 2, tmp_path, config):
        assert_matches(traces, model)


def test_partial_fp8_blocks_run_as_transformers_decodes_them(deepseek, tmp_path):
    def decode(tensors):
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            weight, scales = name.removesuffix("_scale_inv"), tensors.pop(name).float()
            tensors[weight] = finegrained_fp8._dequantize_fp8_weight(
                tensors[weight], scales, [128, 128], torch.float32
            )

    fp8 = converted(deepseek[1], tmp_path / "fp8", FP8)
    stored = tensors_of(fp8)
    assert stored[f"{ATTENTION}.kv_a_proj_with_mqa.weight_scale_inv"].shape == (2, 1)
    assert stored["model.layers.3.self_attn.kv_b_proj.weight"].dtype == torch.float8_e4m3fn
    assert "auto_map" not in read_config(fp8)
    decoded = rewrite(fp8, tmp_path / "decoded", decode, quantization_config=None)
    theirs = transformers.DeepseekV3ForCausalLM.from_pretrained(decoded, dtype=torch.float32)
    assert_matches(trace(config_of(fp8), PROMPTS, 3), theirs)


def test_a_recording_calibrates_the_mixed_format(deepseek, tmp_path):
    folder = deepseek[1]
    source = ModelSource(architecture_of(folder), folder)
    recording = record(source, PROMPTS, "cpu", lambda done, total: None)
    assert recording.load.sum(1).tolist() == [0, *[3 * sum(map(len, PROMPTS))] * 2]
    mixed = converted(folder, tmp_path, MIXED, recording.ranges)
    stored = tensors_of(mixed)
    assert stored[f"{ATTENTION}.kv_b_proj.weight"].dtype == torch.bfloat16
    fused = (stored[f"{ATTENTION}.{n}.weight_scale"] for n in ("q_a_proj", "kv_a_proj_with_mqa"))
    assert torch.equal(*fused)
    assert MIXED.items() <= audit(mixed, source.architecture).items()


def test_the_first_layers_convert_without_the_mtp_layer(deepseek, tmp_path):
    cut = architecture_of(deepseek[1]).first_layers(2)
    convert(plan_conversion(deepseek[1], cut, BF16), tmp_path, lambda done, total: None)
    _, report = transformers.DeepseekV3ForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    assert audit(tmp_path, architecture_of(tmp_path))["expert"] == "bf16"


def test_the_cache_holds_only_the_latent_and_the_rotated_key(deepseek):
    config = config_of(deepseek[1])
    caches = Rank(config, 0, None, lambda done, total: None).model.allocate(Capacity(0, 1), "meta")
    held = sum(tensor.nbytes for cache in caches for tensor in cache)
    assert held == cache_bytes(config)[1] == 3 * 64 * (128 + 16) * 4


@pytest.mark.parametrize("change", [{}, {"mscale": 0.7}, {"mscale_all_dim": 0}])
def test_the_published_yarn_turns_and_scales_as_transformers_does(change):
    config = DEEPSEEK_V3 | {"rope_scaling": DEEPSEEK_V3["rope_scaling"] | change}
    settings = transformers.DeepseekV3Config.from_dict(copy.deepcopy(config))
    oracle, spec = modeling.DeepseekV3RotaryEmbedding(settings), describe(config).mixers[0]
    expected = torch.stack(oracle(torch.zeros(1), torch.arange(2000)[None]), dim=2)[0, :, :, :32]
    actual = rotary_table(spec, 2000, torch.device("cpu"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)
    with torch.device("meta"):
        assert spec.scale == pytest.approx(modeling.DeepseekV3Attention(settings, 0).scaling)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, "the first 3 layers have no experts"),
        ({"n_group": 7}, "256 experts do not make 7 groups"),
        ({"topk_group": 9}, "cannot choose 8 experts in 9 of 8 groups"),
        ({"scoring_func": "softmax"}, "scoring_func is 'softmax', but only 'sigmoid'"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "is 'linear', but only 'yarn'"),
    ],
)
def test_what_cannot_run_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        describe(DEEPSEEK_V3 | change)
