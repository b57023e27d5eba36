"""What we write in four bits, as other programs will read it."""

import json
import re
from fnmatch import fnmatchcase

import pytest
import torch
from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
from compressed_tensors.compressors.nvfp4 import NVFP4PackedCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format

from bringup.errors import InputError
from bringup.runtime.checkpoint import encode
from bringup.runtime.checkpoint.files import read_config
from bringup.runtime.checkpoint.plan import plan_conversion
from bringup.runtime.checkpoint.reader import Checkpoint
from tests.checkpoints import (
    BF16,
    FP8,
    MIXED,
    MXFP4,
    NVFP4,
    architecture_of,
    contents,
    converted,
    rewrite,
    tensors_of,
    with_mtp,
)
from tests.quantizers import modelopt_decode, module_tree

LAYER = "model.language_model.layers.1"


def relative_error(values, source):
    return float((values.float() - source.float()).norm() / source.float().norm())


def as_we_read(folder):
    checkpoint, weights = Checkpoint(folder, "cpu"), architecture_of(folder).weights()
    return {weight: checkpoint.matrix(weight).dequantize(torch.float32) for weight in weights}


@pytest.mark.parametrize(("formats", "projections"), [(NVFP4, 0), (MIXED, 0.0265)])
def test_both_quantisers_decode_our_nvfp4(saved, tmp_path, formats, projections):
    tensors = tensors_of(converted(saved.fused, tmp_path, formats))
    decoded, source = modelopt_decode(tensors), as_we_read(saved.fused)
    for weight, values in as_we_read(tmp_path).items():
        assert torch.equal(values, decoded[weight.name])
        expected = {"expert": 0.0812, "projection": projections}.get(weight.kind, 0)
        assert relative_error(values, source[weight]) == pytest.approx(expected, rel=0.05)
        if weight.kind == "expert":
            state = {
                "weight_packed": tensors[weight.name],
                "weight_scale": tensors[f"{weight.name}_scale"],
                "weight_global_scale": 1 / tensors[f"{weight.name}_scale_2"],
            }
            theirs = NVFP4PackedCompressor.decompress(state, preset_name_to_scheme("NVFP4", []))
            torch.testing.assert_close(theirs["weight"].float(), values, rtol=2**-7, atol=0)


def test_compressed_tensors_follows_our_mxfp4_config_to_the_same_weights(saved, tmp_path):
    tensors = tensors_of(converted(saved.fused, tmp_path, MXFP4))
    ours = {weight.name: values for weight, values in as_we_read(tmp_path).items()}
    model = module_tree(ours)
    config = QuantizationConfig.model_validate(read_config(tmp_path)["quantization_config"])
    apply_quantization_config(model, config)
    modules = {n: m for n, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    assert {f"{name}.weight_packed" for name in modules} == {n for n in tensors if "packed" in n}
    assert len(modules) == 30 * architecture_of(tmp_path).layers
    for name, module in modules.items():
        state = {part: tensors[f"{name}.{part}"] for part in ("weight_packed", "weight_scale")}
        theirs = MXFP4PackedCompressor.decompress(state, module.quantization_scheme)["weight"]
        assert torch.equal(theirs.float(), ours[f"{name}.weight"])
    for weight, source in as_we_read(saved.fused).items():
        expected = 0.112 * (weight.kind == "expert")
        assert relative_error(ours[weight.name], source) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("formats", [NVFP4, MIXED, {"projection": "nvfp4", "expert": "bf16"}])
def test_modelopt_derives_our_config_from_our_quant_file(qwen, tmp_path, formats):
    own = json.loads(
        (converted(qwen.fused, tmp_path, formats) / "hf_quant_config.json").read_text()
    )
    assert convert_hf_quant_config_format(own) == read_config(tmp_path)["quantization_config"]


def test_the_exclusions_cover_the_modules_that_engines_fuse_and_no_expert(qwen, tmp_path):
    source = rewrite(qwen.fused, tmp_path / "source", with_mtp)
    output = converted(converted(source, tmp_path / "fp8", FP8), tmp_path / "nvfp4", NVFP4)
    patterns, tensors = read_config(output)["quantization_config"]["ignore"], tensors_of(output)
    modules = {n.removesuffix(".weight"): t for n, t in tensors.items() if n.endswith(".weight")}
    plain = [n for n, t in modules.items() if t.dtype == torch.bfloat16 and t.ndim > 1]
    fused = [f"{LAYER}.self_attn.qkv_proj", f"{LAYER}.mlp.shared_expert.gate_up_proj"]
    fused += ["model.language_model.layers.0.linear_attn.in_proj_qkvz", "mtp.layers.0.mlp.experts"]
    for name in plain + fused:
        assert any(fnmatchcase(name, pattern) for pattern in patterns), name
    packed = [name for name, tensor in modules.items() if tensor.dtype == torch.uint8]
    assert len(packed) == 3 * 30 and "mtp.layers.0*" in patterns
    for name in [*packed, f"{LAYER}.mlp.experts"]:  # vLLM also matches a pattern as a substring
        assert not any(fnmatchcase(name, f"*{pattern}*") for pattern in patterns), name
    restored = converted(output, tmp_path / "bf16", BF16)
    assert tensors_of(restored).keys() == tensors_of(source).keys()
    assert not (restored / "hf_quant_config.json").exists()


def test_weights_that_engines_fuse_share_a_tensor_scale(qwen, tmp_path):
    def enlarge(tensors):
        for name, tensor in tensors.items():
            if re.search(r"up_proj|k_proj|in_proj_z", name):
                tensor *= 8

    source = rewrite(qwen.split, tmp_path / "source", enlarge)
    after = tensors_of(converted(source, tmp_path / "mixed", MIXED, shard_bytes=1))
    before = tensors_of(source)
    for at, names, suffix, top in (
        (f"{LAYER}.mlp.experts.4", ("gate_proj", "up_proj"), "_scale_2", 2688),
        (f"{LAYER}.mlp.experts.4", ("down_proj",), "_scale_2", 2688),
        (f"{LAYER}.mlp.shared_expert", ("gate_proj", "up_proj"), "_scale", 448),
        (f"{LAYER}.self_attn", ("q_proj", "k_proj", "v_proj"), "_scale", 448),
        (f"{LAYER}.self_attn", ("o_proj",), "_scale", 448),
        ("model.language_model.layers.0.linear_attn", ("in_proj_qkv", "in_proj_z"), "_scale", 448),
    ):
        largest = max(before[f"{at}.{name}.weight"].float().abs().max() for name in names)
        assert all(after[f"{at}.{name}.weight{suffix}"] == largest / top for name in names)


def test_every_expert_gets_its_layers_input_scale_even_if_never_routed(qwen, tmp_path):
    ranges = {weight.name: 3.0 for weight in architecture_of(qwen.fused).weights()}
    ranges = {name: value for name, value in ranges.items() if ".experts.7." not in name}
    ranges[f"{LAYER}.mlp.experts.2.down_proj.weight"] = 2688.0
    ranges[f"{LAYER}.self_attn.o_proj.weight"] = 896.0
    tensors = tensors_of(converted(qwen.fused, tmp_path, MIXED, ranges))
    assert tensors[f"{LAYER}.self_attn.o_proj.input_scale"] == 2
    for expert in range(10):
        assert tensors[f"{LAYER}.mlp.experts.{expert}.down_proj.input_scale"] == 1
        assert tensors[f"{LAYER}.mlp.experts.{expert}.up_proj.input_scale"] == 3 / 2688


@pytest.mark.parametrize("value", [None, 0.0, torch.nan, torch.inf])
def test_a_layer_without_a_usable_range_is_refused(granite, tmp_path, value):
    ranges = {w.name: value for w in architecture_of(granite.fused).weights() if value is not None}
    with pytest.raises(InputError, match="needs an input scale"):
        converted(granite.fused, tmp_path, NVFP4, ranges)


@pytest.mark.parametrize("formats", [MIXED, MXFP4])
def test_bytes_depend_on_neither_layout_nor_pieces_nor_converting_twice(
    qwen, tmp_path, monkeypatch, formats
):
    first = converted(qwen.fused, tmp_path / "first", formats)
    monkeypatch.setitem(encode.PIECE, "cpu", 1)
    assert contents(converted(qwen.split, tmp_path / "split", formats)) == contents(first)
    assert contents(converted(first, tmp_path / "again", formats)) == contents(first)


@pytest.mark.parametrize("formats", [NVFP4, MXFP4])
def test_a_weight_that_is_not_finite_is_named(granite, tmp_path, formats):
    name = "model.layers.1.block_sparse_moe.input_linear.weight"
    source = rewrite(
        granite.fused, tmp_path / "source", lambda t: t[name][3, 200, 0].fill_(torch.nan)
    )
    with pytest.raises(InputError, match=r"layers\.1.*experts\.3\.up_proj\.weight holds NaN"):
        converted(source, tmp_path / "output", formats)


def test_what_no_engine_would_load_is_refused(granite, tmp_path):
    with pytest.raises(InputError, match="cannot write fp8 with nvfp4"):
        converted(granite.fp8, tmp_path, {"expert": "nvfp4"})

    def narrow(tensors):
        for name, tensor in tensors.items():
            if "_linear" in name:
                tensors[name] = tensor[:, :96] if "input" in name else tensor[..., :48]

    source = rewrite(granite.fused, tmp_path, narrow, intermediate_size=48)
    with pytest.raises(InputError, match="48 columns; mxfp4 needs a multiple of 32"):
        plan_conversion(source, architecture_of(source), MXFP4)
