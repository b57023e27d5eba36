"""Activations rounded as engines with 4-bit arithmetic round them."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from modelopt.torch.quantization.qtensor import NVFP4QTensor

from bringup.errors import InputError
from bringup.kernels.formats import Fp8, Nvfp4, fp8
from bringup.kernels.linear import Rows
from bringup.kernels.route import Routes
from bringup.kernels.stored_scales import STORED_SCALES as OPS
from bringup.runtime.config import EngineConfig, ModelSource
from bringup.runtime.rank import Rank
from tests.checkpoints import MIXED, NVFP4, architecture_of, converted, rewrite
from tests.tracing import trace


def test_each_expert_rounds_as_modelopt_does_with_its_own_scales():
    def product(x, matrix):
        codes, scales, _ = NVFP4QTensor.quantize(x, 16, None, matrix.input_scale)
        x = codes.dequantize(scale=scales, double_scale=matrix.input_scale, block_sizes={-1: 16})
        return x @ matrix.dequantize(torch.float32).T

    torch.manual_seed(0)
    mlps = [
        [
            replace(Nvfp4.quantize(torch.randn(64, 64) / 8), input_scale=torch.tensor(top / 2688))
            for top in tops
        ]
        for tops in ((5, 5, 9), (1, 1, 0.5))  # the second expert clips
    ]
    x, shares = torch.randn(7, 64), torch.rand(7, 2)
    expected = sum(
        share[:, None] * product(F.silu(product(x, gate)) * product(x, up), down)
        for share, (gate, up, down) in zip(shares.T, mlps, strict=True)
    )
    routes = Routes(torch.arange(2).repeat(7, 1), shares)
    out = OPS.experts(Rows(x), routes, OPS.pack_experts(mlps, torch.float32))
    torch.testing.assert_close(out.total(), expected)


def test_an_expert_without_input_scales_rounds_alike_in_any_slot():
    torch.manual_seed(0)
    plain = [Fp8.quantize(torch.randn(128, 128) / 8) for _ in range(3)]
    mlps = plain, [replace(matrix, input_scale=torch.tensor(0.02)) for matrix in plain]
    x, slots = Rows(torch.randn(6, 128).bfloat16()), torch.arange(6)[:, None] % 2
    one, other = (
        OPS.experts(x, Routes(asked, torch.ones(6, 1)), OPS.pack_experts(held, torch.bfloat16))
        for held, asked in ((mlps, slots), (mlps[::-1], 1 - slots))
    )
    assert torch.equal(one.values, other.values)


def test_per_tensor_fp8_clips_at_its_calibrated_range():
    one = torch.tensor(1.0)
    identity = Fp8.with_one_scale(fp8.encode(torch.eye(4), one), one, torch.tensor(2 / 448))
    out = OPS.linear(Rows(torch.tensor([[0.5, 1.02, 2, -7]])), OPS.pack([identity], torch.float32))
    torch.testing.assert_close(out, torch.tensor([[0.5, 1, 2, -2]]))


def config_of(folder, **settings):
    return EngineConfig(ModelSource(architecture_of(folder), folder), cache_tokens=128, **settings)


def logits(folder, activations):
    config = config_of(folder, dtype="float32", activations=activations)
    return trace(config, [list(range(40))], 1)[0].logits


@pytest.mark.parametrize("damage", [dict.pop, lambda tensors, name: tensors[name].zero_()])
def test_only_this_mode_needs_the_input_scales(granite, tmp_path, damage):
    whole = converted(granite.fused, tmp_path / "whole", NVFP4)
    name = "model.layers.1.block_sparse_moe.experts.7.up_proj.input_scale"
    damaged = rewrite(whole, tmp_path / "damaged", lambda tensors: damage(tensors, name))
    native = logits(whole, "native")
    assert torch.equal(logits(damaged, "native"), native)
    assert 0.01 < (logits(whole, "stored") - native).norm() / native.norm() < 0.3
    with pytest.raises(InputError, match="needs an input scale"):
        logits(damaged, "stored")


@pytest.mark.parametrize(
    ("formats", "activations", "named"),
    [(NVFP4, "native", "bfloat16"), (MIXED, "native", "fp8"), (MIXED, "stored", "nvfp4")],
)
def test_a_rank_names_its_precisions(granite, tmp_path, formats, activations, named):
    config = config_of(converted(granite.fused, tmp_path, formats), activations=activations)
    info = Rank(config, 0, None, lambda done, total: None).info
    assert (info.activations, info.kv_dtype) == (named, "bfloat16")
