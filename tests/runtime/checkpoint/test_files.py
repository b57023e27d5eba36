import codecs
import re
import shutil
import subprocess
import sys

import pytest
import torch

from bringup.errors import InputError
from bringup.runtime.checkpoint.files import audit, read_config
from tests.checkpoints import FP8, architecture_of, rewrite, tensors_of

LAYER = "model.language_model.layers.1"
Q = f"{LAYER}.self_attn.q_proj.weight"
EXPERT = f"{LAYER}.mlp.experts.7.up_proj.weight"
ROUTER = f"{LAYER}.mlp.gate.weight"
COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {}}


def check(folder):
    return audit(folder, architecture_of(folder))


def unquantise(tensors, name):
    tensors[name] = tensors[name].bfloat16()
    del tensors[f"{name}_scale_inv"]


def test_formats_come_from_the_tensors(saved, tmp_path):
    assert set(check(saved.fused).values()) == {"bf16"}
    formats = check(rewrite(saved.fp8, tmp_path, quantization_config=None))
    assert {kind: format for kind, format in formats.items() if format != "bf16"} == FP8


def test_a_mixed_kind_is_given_its_widest_format(qwen, tmp_path):
    formats = check(rewrite(qwen.fp8, tmp_path, lambda tensors: unquantise(tensors, Q)))
    assert (formats["projection"], formats["expert"]) == ("bf16", "fp8")


def test_layers_that_are_cut_are_skipped_but_undeclared_ones_are_not(granite, tmp_path):
    assert audit(granite.fused, architecture_of(granite.fused).first_layers(1))
    with pytest.raises(InputError, match=r"does not use: model\.layers\.1\."):
        check(rewrite(granite.fused, tmp_path, num_hidden_layers=1))


def test_a_tied_head_may_be_stored(granite, tmp_path):
    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    assert "head" not in check(rewrite(granite.fused, tmp_path, add_head))


def quantise_router(tensors):
    tensors[ROUTER] = tensors[ROUTER].to(torch.float8_e4m3fn)
    tensors[f"{ROUTER}_scale_inv"] = torch.ones(1, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.update(renamed=t.pop(EXPERT)), f"no tensor {EXPERT}"),
        (lambda t: t.pop(f"{Q}_scale_inv"), f"{Q}_scale_inv or {Q}_scale is missing"),
        (lambda t: t.update({Q: t[Q].bfloat16()}), f"does not use: {Q}_scale_inv"),
        (lambda t: t.update({f"{LAYER}.bias": torch.ones(1)}), f"does not use: {LAYER}.bias"),
        (lambda t: t.update({Q: t[Q][:500]}), f"{Q} has shape [500, 128]"),
        (lambda t: t.update({f"{Q}_scale_inv": torch.ones(512, 1)}), "implies [4, 1]"),
        (lambda t: t.update({f"{Q}_scale_inv": torch.ones(4, 1).byte()}), "_scale_inv is U8"),
        (lambda t: t.update({Q: t[Q].view(torch.int8)}), f"{Q} is I8"),
        (lambda t: unquantise(t, EXPERT), f"{EXPERT} is not in the format"),
        (lambda t: t.update({"model.norm.weight": torch.ones(128)}), "stored twice"),
        (quantise_router, f"{ROUTER} is fp8"),
    ],
)
def test_a_faulty_tensor_is_named(qwen, tmp_path, change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        check(rewrite(qwen.fp8, tmp_path, change))


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        *(({"quant_method": m}, m) for m in ("awq", "gptq", "bitsandbytes")),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}},
            },
            "W4A8_AWQ",
        ),
        (
            COMPRESSED | {"config_groups": {"a": {"weights": {"num_bits": 4}}}},
            "compressed-tensors int4",
        ),
        (COMPRESSED | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (COMPRESSED | {"config_groups": []}, "malformed"),
        ("fp8", "malformed"),
        ({"quant_method": "fp8"}, "weight_block_size None"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "1, 32"),
    ],
)
def test_an_unreadable_scheme_is_named(granite, tmp_path, scheme, message):
    with pytest.raises(InputError, match=message):
        check(rewrite(granite.fused, tmp_path, quantization_config=scheme))


def test_a_scheme_that_only_modelopts_own_file_names(granite, tmp_path):
    folder = rewrite(granite.fused, tmp_path)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A16_AWQ"}}')
    with pytest.raises(InputError, match="W4A16_AWQ"):
        check(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "No such file"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "is truncated"),
        (lambda file: file.write_bytes(file.read_bytes()[:50]), "is truncated"),
        (lambda file: file.write_bytes(b""), "is truncated"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda file: file.write_bytes(file.read_bytes().replace(b"dtype", b"dtypo")), "damaged"),
    ],
)
def test_a_faulty_shard_is_named(granite, tmp_path, damage, message):
    folder = shutil.copytree(granite.fp8, tmp_path / "copy")
    shard = sorted(folder.glob("*.safetensors"))[1]
    damage(shard)
    with pytest.raises(InputError, match=f"{shard.name}.*{message}"):
        check(folder)


def test_a_folder_without_a_checkpoint(granite, tmp_path):
    with pytest.raises(InputError, match="no checkpoint folder"):
        read_config(tmp_path / "absent")
    with pytest.raises(InputError, match=r"config\.json: No such file"):
        read_config(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": ')
    with pytest.raises(InputError, match=r"config\.json is not JSON"):
        read_config(tmp_path)
    text = (granite.fused / "config.json").read_bytes()
    (tmp_path / "config.json").write_bytes(codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n"))
    assert read_config(tmp_path) == read_config(granite.fused)
    with pytest.raises(InputError, match=r"neither model\.safetensors"):
        check(tmp_path)


def test_files_outside_the_index_are_left_alone(granite, tmp_path):
    folder = shutil.copytree(granite.fp8, tmp_path / "copy")
    shutil.copy(granite.fused / "model.safetensors", folder / "consolidated.safetensors")
    assert len(tensors_of(folder)) > len(tensors_of(granite.fp8))
    assert check(folder)["expert"] == "fp8"


def test_planning_imports_no_torch():
    code = "import sys, bringup.pipeline.stages.convert, bringup.pipeline.stages.place"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)
