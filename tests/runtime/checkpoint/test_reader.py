import pytest
import torch
import transformers

from bringup.kernels.formats import Fp8
from bringup.runtime.checkpoint.files import audit
from bringup.runtime.checkpoint.reader import Checkpoint
from tests.checkpoints import architecture_of, rewrite, tensors_of


def assert_holds(folder, model):
    """Every weight equals its parameter in transformers' model."""
    architecture, checkpoint = architecture_of(folder), Checkpoint(folder, "cpu")
    audit(folder, architecture)
    state = model.state_dict()
    for weight in architecture.weights():
        name = weight.name.replace("router.layer", "router")
        if weight.kind == "expert":
            module, expert, matrix, _ = name.rsplit(".", 3)
            gate, up = state[f"{module}.gate_up_proj"][int(expert)].chunk(2)
            down = state[f"{module}.down_proj"][int(expert)]
            expected = {"gate_proj": gate, "up_proj": up, "down_proj": down}[matrix]
        else:
            expected = state[name]
        assert torch.equal(checkpoint.tensor(weight).float(), expected), name


@pytest.mark.parametrize("layout", ["fused", "split"])
def test_either_expert_layout(saved, layout):
    assert_holds(getattr(saved, layout), saved.model)


def test_sharded_fp32_with_the_names_in_memory(saved, tmp_path):
    saved.model.save_pretrained(tmp_path, max_shard_size="1MB", save_original_format=False)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_holds(tmp_path, saved.model)


@pytest.mark.parametrize("original_format", [True, False])
def test_text_only_qwen_under_either_prefix(qwen, tmp_path, original_format):
    text = transformers.Qwen3_5MoeForCausalLM.from_pretrained(qwen.fused)
    text.save_pretrained(tmp_path, save_original_format=original_format)
    assert ("model.language_model.norm.weight" in tensors_of(tmp_path)) == original_format
    assert_holds(tmp_path, qwen.model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_fp8_comes_as_stored(qwen, tmp_path, dtype):
    def cast(tensors):
        tensors.update({k: v.to(dtype) for k, v in tensors.items() if k.endswith("_scale_inv")})

    folder = rewrite(qwen.fp8, tmp_path, cast)
    tensors, checkpoint = tensors_of(folder), Checkpoint(folder, "cpu")
    for weight in architecture_of(folder).weights():
        matrix = checkpoint.matrix(weight)
        assert isinstance(matrix, Fp8) == (weight.kind in ("projection", "expert"))
        if isinstance(matrix, Fp8):
            assert torch.equal(matrix.codes.float(), tensors[weight.name].float())
            assert torch.equal(matrix.scales, tensors[f"{weight.name}_scale_inv"])
            assert matrix.scales.dtype == dtype


def test_an_expert_keeps_only_its_own_bytes(granite):
    weight = next(w for w in architecture_of(granite.fused).weights() if w.kind == "expert")
    values = Checkpoint(granite.fused, "cpu").matrix(weight).values
    assert values.untyped_storage().nbytes() == 128 * 128 * 2
