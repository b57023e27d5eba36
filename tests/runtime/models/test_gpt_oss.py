"""gpt-oss against transformers: the model, and its two layouts on disk."""

import copy
import json

import pytest
import torch
import transformers
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRotaryEmbedding

from bringup.errors import InputError
from bringup.runtime.checkpoint.scales import audit_scales
from bringup.runtime.layers.rotary import rotary_table
from bringup.runtime.models import describe
from tests.checkpoints import (
    BF16,
    FP8,
    GPT_OSS_20B,
    MXFP4,
    NVFP4,
    architecture_of,
    converted,
    rewrite,
    tensors_of,
)
from tests.runtime.test_rank import PROMPTS, SPLITS, assert_matches, config_of
from tests.tracing import trace

EXPERTS = "model.layers.1.mlp.experts"


def loaded(folder):
    """Without a GPU, transformers dequantises MXFP4 as it loads."""
    model, report = transformers.GptOssForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model.float()


@pytest.mark.parametrize("split", SPLITS)
def test_logits_match_transformers(gpt_oss, split):
    model, bf16, _ = gpt_oss
    assert_matches(trace(config_of(bf16, max_step_tokens=SPLITS[split]), PROMPTS, 5), model)


def test_transformers_loads_our_mxfp4_and_gives_our_logits(gpt_oss):
    model, _, mxfp4 = gpt_oss
    theirs = loaded(mxfp4)
    assert_matches(trace(config_of(mxfp4), PROMPTS, 3), theirs)
    for name in "gate_up_proj", "down_proj":
        source, decoded = (each.get_parameter(f"{EXPERTS}.{name}") for each in (model, theirs))
        assert 0.10 < (decoded - source).norm() / source.norm() < 0.12


def test_mxfp4_has_the_tensors_of_the_release(gpt_oss):
    stored = {n: tuple(t.shape) for n, t in tensors_of(gpt_oss[2]).items() if EXPERTS in n}
    assert {name.removeprefix(f"{EXPERTS}."): shape for name, shape in stored.items()} == {
        "gate_up_proj_blocks": (10, 320, 5, 16),
        "gate_up_proj_scales": (10, 320, 5),
        "gate_up_proj_bias": (10, 320),
        "down_proj_blocks": (10, 160, 5, 16),
        "down_proj_scales": (10, 160, 5),
        "down_proj_bias": (10, 160),
    }


def test_any_codes_convert_to_the_bf16_that_transformers_decodes(gpt_oss, tmp_path):
    def scramble(tensors):
        for name, tensor in tensors.items():
            if tensor.dtype == torch.uint8:
                tensor.random_(*((0, 256) if name.endswith("blocks") else (110, 130)))

    torch.manual_seed(0)
    source = rewrite(gpt_oss[2], tmp_path / "source", scramble)
    output = converted(source, tmp_path / "bf16", BF16, shard_bytes=400_000)
    assert "quantization_config" not in json.loads((output / "config.json").read_text())
    torch.testing.assert_close(*(loaded(f).state_dict() for f in (output, source)), rtol=0, atol=0)


def test_a_weight_that_is_already_in_its_format_keeps_its_bytes(gpt_oss, tmp_path):
    for source, formats in zip(gpt_oss[1:], (BF16, MXFP4), strict=True):
        again = converted(source, tmp_path / source.name, formats)
        torch.testing.assert_close(tensors_of(again), tensors_of(source), rtol=0, atol=0)


def test_experts_stored_one_by_one_are_interleaved(gpt_oss, tmp_path):
    def split(tensors):
        for name in [name for name in tensors if name.endswith("gate_up_proj")]:
            at = name.removesuffix("gate_up_proj")
            gate_up, down = tensors.pop(name).mT, tensors.pop(f"{at}down_proj").mT
            for role, stack in ("gate", gate_up[:, ::2]), ("up", gate_up[:, 1::2]), ("down", down):
                tensors |= {f"{at}{n}.{role}_proj.weight": m.clone() for n, m in enumerate(stack)}

    output = converted(rewrite(gpt_oss[1], tmp_path / "split", split), tmp_path / "fused", BF16)
    torch.testing.assert_close(tensors_of(output), tensors_of(gpt_oss[1]), rtol=0, atol=0)


def test_a_nan_scale_in_one_row_of_up_is_named(gpt_oss, tmp_path):
    name = f"{EXPERTS}.gate_up_proj_scales"
    folder = rewrite(gpt_oss[2], tmp_path, lambda tensors: tensors[name][9, 319, 4].fill_(255))
    with pytest.raises(InputError, match=f"{name} is NaN"):
        audit_scales(folder, architecture_of(folder))


@pytest.mark.parametrize("formats", [FP8, NVFP4])
def test_other_formats_are_refused(gpt_oss, formats, tmp_path):
    with pytest.raises(InputError, match="gpt_oss has no layout for"):
        converted(gpt_oss[1], tmp_path, formats)


@pytest.mark.parametrize("change", [{}, {"truncate": True}, {"attention_factor": 1.1}])
def test_the_published_yarn_turns_as_transformers_does(change):
    config = GPT_OSS_20B | {"rope_scaling": GPT_OSS_20B["rope_scaling"] | change}
    oracle = GptOssRotaryEmbedding(transformers.GptOssConfig.from_dict(copy.deepcopy(config)))
    expected = torch.stack(oracle(torch.zeros(1), torch.arange(2000)[None]), dim=2)[0]
    actual = rotary_table(describe(config).mixers[0], 2000, torch.device("cpu"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)
