import pytest
import torch
from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from hypothesis import given, settings
from hypothesis import strategies as st
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from bringup.kernels.formats import Mxfp4, Nvfp4, e2m1

GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@st.composite
def weights(draw):
    """Rows that differ in size by up to 2^20, with zeros of both signs."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    rows, columns = draw(st.integers(2, 40)), 32 * draw(st.integers(1, 5))
    sizes = torch.exp2(draw(st.integers(-20, 20)) + draw(st.integers(0, 20)) * torch.rand(rows, 1))
    weight = torch.randn(rows, columns) * sizes * (torch.rand(rows, columns) > 0.1)
    weight[0, :16] = 0
    return weight.to(draw(st.sampled_from([torch.bfloat16, torch.float32])))


def block_errors(matrix, weight):
    return (matrix.dequantize(torch.float64) - weight).square().unflatten(1, (-1, 16)).sum(2)


def test_ties_go_to_the_even_code_and_their_neighbours_do_not():
    ties = (GRID[1:] + GRID[:-1]) / 2
    even = GRID[[0, 2, 2, 4, 4, 6, 6]]
    sizes = torch.cat(
        (ties, ties.nextafter(GRID[:-1]), ties.nextafter(GRID[1:]), GRID, 6 + GRID**9)
    )
    expected = torch.cat((even, GRID[:-1], GRID[1:], GRID, torch.full((8,), 6)))
    assert torch.equal(e2m1.nearest(sizes), expected)
    signed = torch.cat((sizes, -sizes))
    assert torch.equal(e2m1.decode(e2m1.encode(signed)), torch.cat((expected, -expected)))


@settings(max_examples=40)
@given(weights())
def test_the_max_rule_gives_modelopts_bytes(weight):
    theirs, scales, tensor_scale = NVFP4QTensor.quantize(weight, 16)
    ours = Nvfp4.quantize(weight)
    assert torch.equal(ours.codes, theirs._quantized_data)
    assert torch.equal(ours.scales.view(torch.uint8), scales.view(torch.uint8))
    assert ours.tensor_scale == tensor_scale
    decoded = theirs.dequantize(
        torch.float32, scale=scales, double_scale=tensor_scale, block_sizes={-1: 16}
    )
    assert torch.equal(ours.dequantize(torch.float32), decoded)


@settings(max_examples=40)
@given(weights())
def test_no_block_is_worse_for_choosing_by_error(weight):
    by_max, by_error = (Nvfp4.quantize(weight, by_error=rule) for rule in (False, True))
    assert (block_errors(by_error, weight) <= 1.0001 * block_errors(by_max, weight)).all()


def test_choosing_by_error_saves_a_quarter_and_matches_a_sweep_of_all_scales():
    torch.manual_seed(0)
    weight = torch.randn(64, 1024)
    ours = Nvfp4.quantize(weight, by_error=True)
    error = block_errors(ours, weight).sum()
    assert error < 0.75 * block_errors(Nvfp4.quantize(weight), weight).sum()

    def errors(step):
        misses = (weight.abs()[..., None] - GRID * step).abs().amin(2)
        return misses.square().view(-1, 16).sum(1)

    steps = torch.arange(1, 127).byte().view(torch.float8_e4m3fn).float() * ours.tensor_scale
    assert error < 1.001 * torch.stack([errors(step) for step in steps]).amin(0).sum()


@settings(max_examples=40)
@given(weights())
def test_mxfp4_agrees_with_compressed_tensors_and_with_the_decoder_of_gpt_oss(weight):
    scheme = preset_name_to_scheme("MXFP4A16", ["Linear"])
    blocks = weight.float().unflatten(1, (-1, 32))
    scales, _ = calculate_qparams(blocks.amin(2), blocks.amax(2), scheme.weights)
    theirs = MXFP4PackedCompressor.compress(
        {"weight": weight.float(), "weight_scale": scales}, scheme
    )
    ours = Mxfp4.quantize(weight)
    assert torch.equal(ours.scales, theirs["weight_scale"])
    decoded = ours.dequantize(torch.bfloat16)
    assert torch.equal(decoded, MXFP4PackedCompressor.decompress(theirs, scheme)["weight"])
    stacked = ours.codes.unflatten(1, (-1, 16))[None], ours.scales[None]
    assert torch.equal(decoded, convert_moe_packed_tensors(*stacked)[0].T)


@pytest.mark.parametrize("background", [0.0, 1e-40, 1e-30, 1.0])
@pytest.mark.parametrize("outlier", [0.0, 1e-38, 1e6, 1e38])
def test_zeros_and_outliers_get_sound_scales(background, outlier):
    weight = torch.full((2, 64), background)
    weight[0, :32], weight[1, 5] = 0, outlier
    matrices = [Nvfp4.quantize(weight), Nvfp4.quantize(weight, by_error=True)]
    for matrix in matrices:
        assert (matrix.scales.float() * matrix.tensor_scale > 0).all()
    for matrix in (*matrices, Mxfp4.quantize(weight)):
        error = (matrix.dequantize(torch.float32) - weight).abs().max()
        assert error <= 0.2 * weight.max() + 1e-35
