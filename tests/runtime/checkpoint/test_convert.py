import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from bringup.errors import InputError
from bringup.runtime.checkpoint import convert as writer
from bringup.runtime.checkpoint import encode
from bringup.runtime.checkpoint.files import audit, read_config
from bringup.runtime.checkpoint.plan import plan_conversion
from tests.checkpoints import (
    BF16,
    FP8,
    architecture_of,
    contents,
    converted,
    rewrite,
    tensors_of,
    with_mtp,
)


def load(saved, folder, **options):
    model, report = type(saved.model).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model.state_dict()


def decode(state):
    """Element by element, from the format's definition."""
    weights = {}
    for name, tensor in state.items():
        if (scales := state.get(f"{name}_scale_inv")) is not None:
            rows, columns = (torch.arange(size) // 128 for size in tensor.shape[-2:])
            weights[name] = tensor.float() * scales.float()[..., rows, :][..., columns]
        elif not name.endswith("_scale_inv"):
            weights[name] = tensor
    return weights


def assert_is_fp8_of(state, model):
    """E4M3 rounds Gaussian weights by 2.6%. The rest must not change at all."""
    exact = ("norm", "embed", "lm_head", "visual", "router", "gate.weight", "conv1d", "A_log")
    exact += ("dt_bias", "in_proj_a", "in_proj_b")
    for name, source in model.state_dict().items():
        error = float((state[name] - source).norm() / source.norm())
        expected = 0 if any(part in name for part in exact) else pytest.approx(0.0265, abs=0.002)
        assert error == expected, name


def test_transformers_dequantises_our_qwen(qwen):
    scheme = transformers.FineGrainedFP8Config(dequantize=True)
    assert_is_fp8_of(load(qwen, qwen.fp8, quantization_config=scheme), qwen.model)


def test_transformers_fills_its_fp8_modules(saved, monkeypatch):
    # As on a GPU. Without one, this check would switch to the dequantising loader.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *a, **k: None)
    state = load(saved, saved.fp8)
    assert any(name.endswith("experts.gate_up_proj_scale_inv") for name in state)
    assert_is_fp8_of(decode(state), saved.model)


def test_bf16_from_fp8_has_the_original_layout(saved, tmp_path):
    converted(saved.fp8, tmp_path, BF16)
    assert "quantization_config" not in read_config(tmp_path)
    assert tensors_of(tmp_path).keys() == tensors_of(saved.fused).keys()
    assert_is_fp8_of(load(saved, tmp_path), saved.model)


def test_bytes_depend_on_neither_source_layout_nor_piece_size(saved, tmp_path, monkeypatch):
    monkeypatch.setitem(encode.PIECE, "cpu", 1)
    monkeypatch.setattr(encode, "COPY_BYTES", 1000)
    before = contents(saved.split)
    converted(saved.split, tmp_path, FP8, shard_bytes=400_000)
    assert contents(tmp_path) == contents(saved.fp8)
    assert contents(saved.split) == before


def test_no_read_grows_with_the_tensor(qwen, tmp_path, monkeypatch):
    rows = []
    read = encode.read_matrix
    monkeypatch.setitem(encode.PIECE, "cpu", 128 * 128)
    monkeypatch.setattr(
        encode, "read_matrix", lambda w, on: rows.append(w.parts[0].shape[0]) or read(w, on)
    )
    converted(qwen.fused, tmp_path, FP8)
    assert max(rows) == 128  # q_proj has 512


def test_the_index_and_side_files(saved):
    index = json.loads((saved.fp8 / "model.safetensors.index.json").read_text())
    tensors = tensors_of(saved.fp8)
    assert index["weight_map"].keys() == tensors.keys()
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    assert {t.dtype for name, t in tensors.items() if "scale_inv" in name} == {torch.bfloat16}
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (saved.fp8 / name).read_bytes() == (saved.fused / name).read_bytes()


def test_mtp_is_quantised_like_the_other_layers_and_comes_back(qwen, tmp_path):
    source = rewrite(qwen.fused, tmp_path / "source", with_mtp)
    (source / "chat_template.jinja").write_text("{{ messages }}")
    (source / "pytorch_model.bin").write_text("stale weights")
    output = converted(source, tmp_path / "fp8", FP8)
    before, after = tensors_of(source), tensors_of(output)
    for module in ("self_attn.q_proj", "mlp.experts.9.up_proj", "mlp.shared_expert.down_proj"):
        name = f"mtp.layers.0.{module}.weight"
        assert after[name].dtype == torch.float8_e4m3fn
        torch.testing.assert_close(decode(after)[name], before[name].float(), rtol=0.07, atol=1e-4)
    assert torch.equal(after["mtp.fc.weight"], before["mtp.fc.weight"])
    assert "mtp.fc" in read_config(output)["quantization_config"]["modules_to_not_convert"]
    assert (output / "chat_template.jinja").read_text() == "{{ messages }}"
    assert not (output / "pytorch_model.bin").exists()
    assert tensors_of(converted(output, tmp_path / "bf16", BF16)).keys() == before.keys()


def test_weights_already_in_the_format_keep_their_bytes(qwen, tmp_path):
    experts = converted(qwen.fused, tmp_path / "experts", {"expert": "fp8"})
    assert audit(experts, architecture_of(experts))["projection"] == "bf16"
    both = converted(experts, tmp_path / "both", FP8, shard_bytes=400_000)
    assert contents(both) == contents(qwen.fp8)


def test_a_text_only_checkpoint_keeps_its_prefix(qwen, tmp_path):
    text = transformers.Qwen3_5MoeForCausalLM.from_pretrained(qwen.fused)
    text.save_pretrained(tmp_path / "source", save_original_format=False)
    output = converted(tmp_path / "source", tmp_path / "fp8", FP8)
    assert not any("language_model" in name for name in tensors_of(output))
    assert_is_fp8_of(load(SimpleNamespace(model=text), output, device_map="cpu"), text.float())


def test_first_layers_make_a_whole_checkpoint(qwen, tmp_path):
    architecture = architecture_of(qwen.fused).first_layers(2)
    plan = plan_conversion(qwen.fused, architecture, BF16)
    writer.convert(plan, tmp_path, lambda done, total: None)
    assert architecture_of(tmp_path) == architecture
    assert not any(".layers.2." in name for name in load(qwen, tmp_path))


def test_a_weight_that_is_not_finite_is_named(granite, tmp_path):
    name = "model.layers.1.self_attn.k_proj.weight"
    source = rewrite(granite.fused, tmp_path / "source", lambda t: t[name][3, 4].fill_(torch.inf))
    with pytest.raises(InputError, match=f"{name} holds NaN or infinite"):
        converted(source, tmp_path / "fp8", FP8)


def test_fused_experts_cannot_share_a_block(granite, tmp_path):
    def narrow(tensors):
        for name, tensor in tensors.items():
            if "_linear" in name:
                tensors[name] = tensor[:, :192] if "input" in name else tensor[..., :96]

    source = rewrite(granite.fused, tmp_path, narrow, intermediate_size=96)
    with pytest.raises(InputError, match="gate and up meet at row 96"):
        plan_conversion(source, architecture_of(source), FP8)


def test_nothing_is_written_to_a_full_disk_or_over_files(granite, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="is not empty"):
        converted(granite.fused, granite.fused, FP8)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1_000_000))
    with pytest.raises(InputError, match="GB free"):
        converted(granite.fused, tmp_path, FP8)
    assert not list(tmp_path.iterdir())
