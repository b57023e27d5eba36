from dataclasses import replace

import pytest

from bringup.errors import InputError
from bringup.pipeline.setup import Eplb, Quant, Setup
from bringup.pipeline.stage import Context
from bringup.pipeline.stages.convert import Convert
from bringup.runtime.checkpoint.files import audit, read_config
from bringup.runtime.config import EngineConfig, ModelSource, RandomWeights
from tests.checkpoints import (
    BF16,
    FP8,
    MIXED,
    MXFP4,
    NVFP4,
    architecture_of,
    converted,
    rewrite,
    tensors_of,
)
from tests.tiny import save_tiny


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    save_tiny("granite", folder)
    return folder


def setup_of(folder, formats):
    model = ModelSource(architecture_of(folder), folder)
    stored = audit(folder, model.architecture)
    quant = Quant("recipe", formats)
    return Setup("tiny", read_config(folder), model, "key", stored, quant, Eplb(), 1, "cpu")


def test_it_reports_sizes_and_error_and_hands_over_its_folder(source, tmp_path):
    setup, progress = setup_of(source, FP8), []
    metrics = Convert().run(
        Context(setup, tmp_path, {}, lambda *p: progress.append(p), print, None)
    )
    before, after = (sum(t.nbytes for t in tensors_of(f).values()) for f in (source, tmp_path))
    assert (metrics["source_gb"], metrics["output_gb"]) == (before / 1e9, after / 1e9)
    assert Convert().disk_bytes(setup) == after
    assert 0.025 < metrics["relative_error"] < metrics["worst_relative_error"] < 0.028
    layers = [metrics[f"relative_error/model.layers.{layer}"] for layer in range(2)]
    assert min(layers) < metrics["relative_error"] < max(layers)
    assert progress[-1] == (before, before)
    assert Convert().configure(EngineConfig(setup.source), tmp_path).model.weights == tmp_path


def test_it_is_skipped_only_when_no_weight_would_change(source, tmp_path):
    def restore_one(tensors):
        name = "model.layers.0.self_attn.q_proj.weight"
        tensors[name] = tensors[name].bfloat16()
        del tensors[f"{name}_scale_inv"]

    fp8 = converted(source, tmp_path / "fp8", FP8)
    dense = converted(source, tmp_path / "dense", {"projection": "fp8"})
    mixed = rewrite(dense, tmp_path / "mixed", restore_one)
    for folder, skipped in ((source, [{}, BF16]), (fp8, [{}, FP8]), (mixed, [{}])):
        assert [f for f in ({}, BF16, FP8) if Convert().skip(setup_of(folder, f))] == skipped
    setup = setup_of(source, FP8)
    assert Convert().skip(replace(setup, source=replace(setup.source, weights=RandomWeights())))


@pytest.mark.parametrize(
    ("formats", "message"), [({"experts": "fp8"}, "not 'experts'"), ({"expert": "int4"}, "'int4'")]
)
def test_a_recipe_that_would_match_nothing_is_refused(formats, message):
    with pytest.raises(InputError, match=message):
        Quant("custom", formats)


def test_only_formats_with_input_scales_need_a_recording(source):
    needing = [f for f in (FP8, NVFP4, MIXED, MXFP4) if Convert().inputs(setup_of(source, f))]
    assert needing == [NVFP4, MIXED]
    with pytest.raises(InputError, match="cannot write fp8 with mxfp4"):
        Convert().check(setup_of(source, MXFP4 | {"projection": "fp8"}))
    with pytest.raises(InputError, match=r"quant\.rule=best is not"):
        Quant("nvfp4", NVFP4, "best")
