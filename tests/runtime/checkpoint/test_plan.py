import pytest

from bringup.runtime.checkpoint.plan import SHARD_BYTES, plan_conversion
from bringup.runtime.memory import checkpoint_bytes
from tests.checkpoints import (
    BF16,
    FP8,
    NVFP4,
    QWEN_35B,
    QWEN_397B,
    architecture_of,
    save_sparse_release,
)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = save_sparse_release(QWEN_35B, tmp_path_factory.mktemp("35b"))
    yield folder
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("formats", "tensors", "size", "unconverted"),
    [(FP8, 64_196, 37_454_799_072, 287), (BF16, 1_811, 71_903_655_008, 0)],
)
def test_the_35b_has_the_totals_of_qwens_releases(release, formats, tensors, size, unconverted):
    architecture = architecture_of(release)
    plan = plan_conversion(release, architecture, formats)
    assert (len(plan.tensors), plan.output_bytes) == (tensors, size)
    scheme = plan.documents["config.json"].get("quantization_config", {})
    assert len(scheme.get("modules_to_not_convert", [])) == unconverted
    for shard in plan.shards:
        written = sum(move.target.size for move in shard.moves)
        assert written == sum(tensor.size for tensor in shard.tensors) <= SHARD_BYTES

    text = [t for t in plan.tensors if not t.name.startswith(("mtp.", "model.visual."))]
    widened = sum(tensor.size // 2 for tensor in text if tensor.dtype == "F32")
    assert checkpoint_bytes(architecture, formats) == sum(t.size for t in text) - widened


def test_the_last_expert_of_a_tensor_with_2_to_the_32_elements(tmp_path):
    config = QWEN_397B | {"text_config": QWEN_397B["text_config"] | {"num_hidden_layers": 4}}
    folder = save_sparse_release(config, tmp_path)
    plan = plan_conversion(folder, architecture_of(folder), FP8)
    (folder / "model.safetensors").unlink()
    sources = {move.name: move.source.parts[0] for shard in plan.shards for move in shard.moves}
    at = "model.language_model.layers.0.mlp.experts"
    first, last = sources[f"{at}.0.gate_proj.weight"], sources[f"{at}.511.up_proj.weight"]
    assert last.start + last.size - first.start == 2 * 2**32


def test_the_397b_has_the_totals_and_exclusions_of_nvidias_release(tmp_path):
    folder = save_sparse_release(QWEN_397B, tmp_path)
    plan = plan_conversion(folder, architecture_of(folder), NVFP4)
    (folder / "model.safetensors").unlink()
    assert plan.source_bytes == 806_795_875_168
    assert (len(plan.tensors), round(plan.output_bytes / 1e9, 1)) == (371_444, 251.1)

    theirs = {"lm_head", "model.visual*", "mtp.layers.0*"}
    omitted = {"model.language_model.embed_tokens", "mtp*"}  # which they leave unquantised too
    for layer in range(60):
        at, mixer = f"model.language_model.layers.{layer}", "linear" if layer % 4 < 3 else "self"
        theirs |= {
            f"{at}.{mixer}_attn*",
            f"{at}.mlp.shared_expert*",
            f"{at}.mlp.shared_expert_gate",
        }
        omitted.add(f"{at}.mlp.gate")
    ours = plan.documents["hf_quant_config.json"]["quantization"]["exclude_modules"]
    assert set(ours) == theirs | omitted
