"""Files that other quantisers wrote, read and run as they are."""

import pytest
import torch

from bringup.runtime.checkpoint.files import audit, read_config
from bringup.runtime.checkpoint.reader import Checkpoint
from bringup.runtime.checkpoint.scales import audit_scales
from bringup.runtime.config import EngineConfig, ModelSource
from tests.checkpoints import BF16, MIXED, NVFP4, architecture_of, converted, rewrite, tensors_of
from tests.quantizers import compressed_export, modelopt_decode, modelopt_export
from tests.tracing import trace

EXPERTS = r"re:.*\.experts\..*"
DENSE = r"re:.*(self_attn.*proj|in_proj_qkv|in_proj_z|out_proj|shared_expert\..*)$"
# Parts of the projections that run as one matrix.
SOME = r"re:.*(q_proj|in_proj_z|shared_expert\.(up|down)_proj)$"


def logits(folder):
    model = ModelSource(architecture_of(folder), folder)
    return trace(EngineConfig(model, dtype="float32", cache_tokens=128), [[5, 9, 200]], 1)[0].logits


def assert_reads_as(folder, decoded, scratch, rtol):
    architecture, checkpoint = architecture_of(folder), Checkpoint(folder, "cpu")
    audit_scales(folder, architecture)
    ours = {w.name: checkpoint.matrix(w).dequantize(torch.float32) for w in architecture.weights()}
    for name, values in ours.items():
        torch.testing.assert_close(values, decoded[name], rtol=rtol, atol=0, msg=name)

    def decode(tensors):
        tensors.clear()
        tensors.update(ours)

    plain = rewrite(folder, scratch / "plain", decode, quantization_config=None)
    assert torch.equal(logits(folder), logits(plain))
    restored = Checkpoint(converted(folder, scratch / "bf16", BF16), "cpu")
    for weight in architecture.weights():
        assert torch.equal(restored.tensor(weight), ours[weight.name].bfloat16()), weight.name


@pytest.fixture(scope="module")
def nvidia(qwen, tmp_path_factory):
    """The recipe of NVIDIA's Qwen3.5 releases."""
    return modelopt_export(qwen.model, tmp_path_factory.mktemp("nvidia"), {"*.experts.*": "nvfp4"})


def test_modelopts_nvfp4(nvidia, tmp_path):
    assert audit(nvidia, architecture_of(nvidia))["expert"] == "nvfp4"
    assert any(name.endswith("k_proj.k_scale") for name in tensors_of(nvidia))
    assert_reads_as(nvidia, modelopt_decode(tensors_of(nvidia)), tmp_path, rtol=0)


def test_modelopts_mixed_precision_with_a_4_bit_head(qwen, tmp_path):
    numbers = {"*_attn.*": "fp8", "*.mlp.*": "nvfp4", "lm_head.": "nvfp4"}
    folder = modelopt_export(qwen.model, tmp_path / "mixed", numbers)
    assert read_config(folder)["quantization_config"]["quant_algo"] == "MIXED_PRECISION"
    formats = audit(folder, architecture_of(folder))
    assert (formats["projection"], formats["head"]) == ("fp8_tensor", "nvfp4")
    assert_reads_as(folder, modelopt_decode(tensors_of(folder)), tmp_path, rtol=0)


def test_with_the_max_rule_our_checkpoint_is_modelopts(qwen, nvidia, tmp_path):
    ours = tensors_of(converted(qwen.fused, tmp_path, NVFP4, by_error=False))
    theirs = {k: v for k, v in tensors_of(nvidia).items() if k[-8:] not in (".k_scale", ".v_scale")}
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert name.endswith("input_scale") or torch.equal(ours[name].float(), tensor.float()), name


def test_our_mixed_checkpoint_has_modelopts_tensors_and_layer_table(qwen, tmp_path):
    numbers = {"*_attn.*": "fp8", "*shared_expert.*": "fp8", "*.experts.*": "nvfp4"}
    theirs = modelopt_export(qwen.model, tmp_path / "theirs", numbers)
    ours = converted(qwen.fused, tmp_path / "ours", MIXED)

    def described(folder):
        scheme = read_config(folder)["quantization_config"]
        tensors = tensors_of(folder).items()
        shapes = {
            k: (v.dtype, v.shape) for k, v in tensors if k[-8:] not in (".k_scale", ".v_scale")
        }
        groups = sorted(scheme["config_groups"].values(), key=lambda group: group["targets"])
        return shapes, scheme["quantized_layers"], groups

    assert described(ours) == described(theirs)


@pytest.mark.parametrize(
    ("preset", "targets", "format"),
    [
        ("NVFP4", [EXPERTS], "nvfp4"),
        ("NVFP4", [EXPERTS, DENSE], "nvfp4"),
        ("NVFP4", [EXPERTS, SOME], "nvfp4"),
        ("MXFP4A16", [EXPERTS, DENSE], "mxfp4"),
        ("FP8", [EXPERTS, DENSE], "fp8_tensor"),
        ("FP8_DYNAMIC", [EXPERTS, DENSE], "fp8_row"),
        ("FP8_BLOCK", [EXPERTS, DENSE], "fp8"),
    ],
)
def test_compressed_tensors(qwen, tmp_path, preset, targets, format):
    folder = tmp_path / "theirs"
    decoded = compressed_export(qwen.split, folder, preset, targets)
    assert audit(folder, architecture_of(folder))["expert"] == format
    assert_reads_as(folder, decoded, tmp_path, rtol=2**-7)  # they decode in bf16


def test_nvfp4_keeps_its_codes_in_our_layout_unless_gate_and_up_disagree(qwen, tmp_path):
    def differ(tensors):
        for name in [name for name in tensors if ".experts." in name and "up_proj" in name]:
            gate = tensors[name.replace("up_proj", "gate_proj")]
            tensors[name] = gate * 8 if ".experts.3." in name else gate.flip(0)

    theirs = tmp_path / "theirs"
    source = rewrite(qwen.split, tmp_path / "source", differ)
    decoded = compressed_export(source, theirs, "NVFP4", [EXPERTS])
    assert_reads_as(theirs, decoded, tmp_path, rtol=2**-7)
    before, after = tensors_of(theirs), tensors_of(converted(theirs, tmp_path / "ours", NVFP4))
    at, ours = "model.language_model.layers.1.mlp.experts", modelopt_decode(after)
    for expert, kept in ((2, True), (3, False)):
        gate, up = (f"{at}.{expert}.{matrix}_proj.weight" for matrix in ("gate", "up"))
        assert after[f"{gate}_scale_2"] == after[f"{up}_scale_2"]
        assert torch.equal(after[gate], before[f"{gate}_packed"]) or not kept
        for name in (gate, up):
            assert (ours[name] - decoded[name]).norm() < 0.01 * decoded[name].norm()
