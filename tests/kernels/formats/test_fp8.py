import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bringup.kernels.formats import Fp8

sizes = st.sampled_from([1, 100, 128, 192, 256, 576])


@settings(derandomize=True, max_examples=30, deadline=None)
@given(sizes, sizes, st.integers(-20, 20))
def test_each_block_follows_the_definition(rows, columns, exponent):
    torch.manual_seed(0)
    weight = torch.randn(rows, columns) * torch.rand(rows, 1) * 2.0**exponent
    matrix = Fp8.quantize(weight)
    decoded = matrix.dequantize(torch.float32)
    for row in range(0, rows, 128):
        for column in range(0, columns, 128):
            block = slice(row, row + 128), slice(column, column + 128)
            scale = (weight[block].abs().max() / 448).bfloat16().float()
            codes = (weight[block] / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float()
            assert matrix.scales[row // 128, column // 128] == scale
            assert torch.equal(decoded[block], codes * scale)


@pytest.mark.parametrize("with_nan", [False, True])
def test_every_code_decodes_as_in_torch(with_nan):
    codes = [code for code in range(256) if with_nan or code & 0x7F != 0x7F]
    codes = torch.tensor([codes], dtype=torch.uint8).view(torch.float8_e4m3fn)
    decoded = Fp8(codes, torch.ones(1, 2)).dequantize(torch.float32)
    torch.testing.assert_close(decoded, codes.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("value", [0.0, 1e-40, 1e-38, 1e-30, 1e38])
def test_extreme_blocks_stay_finite(value):
    weight = torch.zeros(128, 256)
    weight[5, 5] = value
    matrix = Fp8.quantize(weight)
    assert (matrix.scales > 0).all()
    torch.testing.assert_close(matrix.dequantize(torch.float32), weight, rtol=0.01, atol=1e-35)
