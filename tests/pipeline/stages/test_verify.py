import math
import os
import subprocess
import sys
import weakref
from dataclasses import replace
from functools import cache

import pytest
import torch

from bringup.errors import InputError
from bringup.kernels.formats import Fp8
from bringup.pipeline.engines.settings import EngineSettings
from bringup.pipeline.setup import Eplb, Quant, Setup
from bringup.pipeline.stage import Context
from bringup.pipeline.stages.verify import Verify
from bringup.runtime.checkpoint.files import audit, read_config
from bringup.runtime.config import ModelSource, RandomWeights
from bringup.runtime.layers.attention import Attention
from bringup.runtime.verify import compare, oracle
from bringup.runtime.verify.verdict import divergences
from tests.checkpoints import FP8, MIXED, MXFP4, architecture_of, converted, rewrite
from tests.tiny import FAMILIES, save_tiny, save_tokenizer

SHORT = Verify(tokens=100, length=70)  # longer than a page, a chunk and a window
EXPERTS = "model.layers.1.block_sparse_moe"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @cache
    def folder_of(family, fused=True):
        save_tiny(family, folder := tmp_path_factory.mktemp(family), fused)
        return folder

    return folder_of


def setup_of(folder, formats=None, **engine):
    model = ModelSource(architecture_of(folder), folder)
    stored, quant = audit(folder, model.architecture), Quant("recipe", formats or {})
    setup = Setup("tiny", read_config(folder), model, "key", stored, quant, Eplb(), 1, "cpu")
    return replace(setup, engine=EngineSettings(**engine))


def described_as(setup, **changes):
    architecture = replace(setup.architecture, **changes)
    return replace(setup, source=replace(setup.source, architecture=architecture))


@pytest.fixture
def verify(tmp_path):
    def run(setup, converted=None, stage=SHORT):
        stage.check(setup)
        stage.fetch(setup)
        inputs = {"convert": converted} if converted else {}
        metrics = stage.run(Context(setup, tmp_path, inputs, lambda *_: None, print, None))
        return metrics, stage.conclusion(metrics)

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_agrees_exactly_and_in_its_coarsest_format(family, tiny, verify, tmp_path):
    source = tiny(family)
    exact, conclusion = verify(setup_of(source, dtype="float32"))
    assert conclusion.text.startswith("pass") and exact["tokens"] == 100
    model = architecture_of(source)
    assert exact[f"stream/{model.layers - 1}"] < 1e-5 and exact["kl"] < 1e-6
    assert [n for n in range(model.layers) if exact.get(f"routing/{n}") == 0] == [*model.moe_layers]

    lossy = converted(source, tmp_path / "mxfp4", MXFP4)
    metrics, conclusion = verify(setup_of(source, MXFP4), lossy)
    assert not conclusion.fails_run and metrics["experts/1"] > 0.05 and metrics["kl"] > 1e-4


@pytest.mark.parametrize(("formats", "activations"), [(FP8, "native"), (MIXED, "stored")])
def test_rounded_activations_raise_no_alarm(formats, activations, tiny, verify, tmp_path):
    lossy = converted(source := tiny("qwen3_5"), tmp_path / "lossy", formats)
    metrics, conclusion = verify(setup_of(source, formats, activations=activations), lossy)
    assert not conclusion.fails_run and metrics["mixer/0"] > 0.05


@pytest.mark.parametrize(
    ("family", "formats"), [("deepseek_v3", FP8), ("granite", FP8), ("gpt_oss", MXFP4)]
)
def test_transformers_decodes_a_quantised_source(family, formats, tiny, verify, tmp_path):
    """With partial blocks, fused scales, and interleaved rows."""
    source = converted(tiny(family), tmp_path / "source", formats)
    metrics, conclusion = verify(setup_of(source, dtype="float32"))
    assert not conclusion.fails_run and metrics["stream/1"] < 1e-5


def test_a_wrong_norm_convention_is_located(tiny, verify):
    metrics, conclusion = verify(described_as(setup_of(tiny("qwen3_5")), norm_offset=0.0))
    assert conclusion.fails_run and metrics["embedding"] == 0
    assert conclusion.text.startswith("fail at layer 0, the norm before the mixer: an error")


def test_swapped_gate_and_up_are_located_through_4_bits(tiny, verify, tmp_path):
    def swap(tensors):
        name = f"{EXPERTS}.input_linear.weight"
        tensors[name] = tensors[name].roll(128, 1)

    swapped = rewrite(source := tiny("granite"), tmp_path / "swapped", swap)
    lossy = converted(swapped, tmp_path / "mxfp4", MXFP4)
    metrics, conclusion = verify(setup_of(source, MXFP4), lossy)
    assert divergences(metrics) == ["experts/1"]
    assert conclusion.fails_run and "layer 1, the experts" in conclusion.text
    marked = [row for row in (tmp_path / "layers.txt").read_text().splitlines() if "!" in row]
    assert [(row[0], row.split()[5][-1]) for row in marked] == [("1", "!")]


@pytest.mark.parametrize("factor", [lambda scale: 1 / scale, lambda scale: scale * math.nan])
def test_a_bad_scale_is_located_and_blames_no_later_layer(factor, tiny, verify, tmp_path):
    def spoil(tensors):
        name = "model.layers.0.self_attn.o_proj.weight_scale_inv"
        tensors[name] = factor(tensors[name])

    fp8 = converted(source := tiny("granite"), tmp_path / "fp8", FP8)
    metrics, conclusion = verify(setup_of(source, FP8), rewrite(fp8, tmp_path / "bad", spoil))
    assert [name for name in divergences(metrics) if name != "kl"] == ["mixer/0"]
    assert conclusion.fails_run and not any(map(math.isnan, metrics.values()))


def test_a_fault_in_our_decoder_is_not_shared_by_the_oracle(tiny, verify, tmp_path, monkeypatch):
    source, decode = converted(tiny("granite"), tmp_path / "fp8", FP8), Fp8.dequantize
    assert not verify(setup_of(source))[1].fails_run
    monkeypatch.setattr(Fp8, "dequantize", lambda *given: 2 * decode(*given))
    assert divergences(verify(setup_of(source))[0])[0] == "mixer/0"


@pytest.mark.parametrize(
    ("scale", "first"),
    [("embedding_scale", "embedding"), ("residual_scale", "mixer/0"), ("logit_scale", "head")],
)
def test_an_inverted_scale_of_the_family_is_located(scale, first, tiny, verify):
    setup = setup_of(tiny("granite"))
    metrics, conclusion = verify(
        described_as(setup, **{scale: 1 / getattr(setup.architecture, scale)})
    )
    assert conclusion.fails_run and divergences(metrics)[0] == first


def test_a_fault_of_decoding_alone_is_found(tiny, verify, monkeypatch):
    def forgetful(self, x, cache, batch):
        for part in cache if len(batch.ages) else ():
            part.zero_()
        return attend(self, x, cache, batch)

    attend = Attention.__call__
    monkeypatch.setattr(Attention, "__call__", forgetful)
    assert divergences(verify(setup_of(tiny("granite")))[0])[0] == "mixer/0"


def test_a_reference_locates_a_fault_in_the_source_itself(tiny, verify, tmp_path):
    def shift(tensors):
        name = f"{EXPERTS}.router.layer.weight"
        tensors[name] = tensors[name].roll(1, 0)

    save_tokenizer(source := rewrite(tiny("granite"), tmp_path / "source", shift))
    stage = replace(SHORT, reference=str(tiny("granite")))
    metrics, conclusion = verify(setup_of(source), stage=stage)
    assert "at layer 1, the router" in conclusion.text and metrics["routing_agreement"] < 0.8


def test_the_first_layers_can_be_checked_on_a_single_token(tiny, verify):
    setup = setup_of(tiny("qwen3_5"), dtype="float32")
    first = described_as(setup, mixers=setup.architecture.mixers[:2])
    metrics, conclusion = verify(first, stage=Verify(tokens=1))
    assert not conclusion.fails_run and metrics["kl"] < 1e-6 and "mixer/2" not in metrics


def test_neither_side_holds_two_layers(tiny, verify, monkeypatch):
    blocks, held = weakref.WeakSet(), []

    class Counted(compare.Block):
        def __init__(self, *given):
            super().__init__(*given)
            blocks.add(self)

    def load(model, *given):
        held.append(len(blocks) + sum(not weight.is_meta for weight in model.parameters()))
        return really_load(model, *given)

    really_load = oracle.convert_and_load_state_dict_in_model
    monkeypatch.setattr(oracle, "convert_and_load_state_dict_in_model", load)
    monkeypatch.setattr(compare, "Block", Counted)
    verify(setup_of(tiny("qwen3_5")))
    assert held == [0] * 5  # before the embedding, each layer, and the head


def test_what_transformers_cannot_read_is_refused(tiny, verify, tmp_path):
    nvfp4 = setup_of(converted(source := tiny("granite"), tmp_path / "nvfp4", MIXED))
    with pytest.raises(InputError, match=r"quantised with modelopt\. Set verify\.reference"):
        SHORT.check(nvfp4)
    assert not verify(nvfp4, stage=replace(SHORT, reference=str(source)))[1].fails_run
    with pytest.raises(InputError, match=r"finds no model\.layers\.0\..*gate_up_proj"):
        verify(setup_of(tiny("granite", fused=False)))
    with pytest.raises(InputError, match="needs transformers to have the model_type 'ours'"):
        SHORT.fetch(replace(nvfp4, config={"model_type": "ours"}))


def test_a_checkpoint_s_own_code_is_not_run(tiny, verify, tmp_path):
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    save_tokenizer(source := rewrite(tiny("granite"), tmp_path / "source", **own))
    (source / "own.py").write_text("raise SystemExit")
    assert not verify(setup_of(source))[1].fails_run


def test_transformers_takes_no_kernels_from_other_packages(tiny, tmp_path, monkeypatch):
    for package in "fla", "causal_conv1d":
        (tmp_path / f"{package}.py").write_text("raise SystemExit(3)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    script = "import sys; from bringup.runtime.verify.oracle import Oracle, Path\n"
    script += "Oracle(Path(sys.argv[1]), [[1]], 'cpu')"
    subprocess.run([sys.executable, "-c", script, tiny("qwen3_5")], check=True)


def test_a_layer_too_large_for_memory_is_refused_before_any_job(tiny):
    setup = setup_of(tiny("granite"))
    huge = described_as(setup, moe=replace(setup.architecture.moe, width=2**35))
    with pytest.raises(InputError, match=r"needs over .* GiB for one layer"):
        SHORT.fetch(huge)


def test_bad_settings_are_refused_and_random_weights_skipped(tiny):
    setup = setup_of(tiny("granite"))
    for settings, message in (
        ({"tokens": 0}, "verify.tokens=0"),
        ({"tolerance": math.nan}, "verify.tolerance=nan"),
        ({"prompts": "absent.txt"}, "cannot read absent.txt"),
        ({"reference": "absent"}, "no checkpoint folder absent"),
        ({"reference": str(tiny("qwen3"))}, "has model_type qwen3_moe, and the model granitemoe"),
    ):
        with pytest.raises(InputError, match=message):
            Verify(**settings).check(setup)
    assert SHORT.skip(replace(setup, source=replace(setup.source, weights=RandomWeights())))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("family", "formats"), [("qwen3", FP8), ("qwen3", MXFP4), ("deepseek_v3", FP8)]
)
def test_the_triton_ops_agree(family, formats, tiny, verify, tmp_path):
    lossy = converted(source := tiny(family), tmp_path / "lossy", formats)
    metrics, conclusion = verify(replace(setup_of(source, formats), device="cuda"), lossy)
    assert not conclusion.fails_run and metrics["peak_gpu_gib"] > 0
