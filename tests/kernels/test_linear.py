import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bringup.errors import InputError
from bringup.kernels.formats import Bf16, Fp8
from bringup.kernels.linear import Rows, gpu
from bringup.kernels.linear.reference import round_input
from bringup.kernels.ops import REFERENCE
from bringup.kernels.table import Table
from tests.kernels.harness import (
    DEVICE,
    FP8_TOLERANCE,
    HALF,
    TRITON,
    assert_rows_close,
    normal,
    on_gpu,
)


def uneven(rows, columns):
    """Each block has a size of its own, so that a scale taken from another block shows."""
    sizes = normal(-(-rows // 128), -(-columns // 128), dtype=torch.float32).exp()
    sizes = sizes.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    return (normal(rows, columns) * sizes * columns**-0.5).to(HALF)


@pytest.mark.parametrize(
    ("rows", "n", "k"),
    [(1, 128, 256), (70, 256, 384), (3, 256, 1024)]
    + [on_gpu(m, *nk) for m in (1, 17, 128, 1001) for nk in ((6144, 2048), (1024, 4096))],
)
def test_triton_fp8_matches_the_reference(rows, n, k):
    x, parts = Rows(uneven(rows, k)), [Fp8.quantize(uneven(n, k)) for _ in range(2)]
    bias = normal(2 * n, dtype=HALF) if rows == 3 else None
    weight, plain = (ops.pack(parts, HALF)._replace(bias=bias) for ops in (TRITON, REFERENCE))
    expected = REFERENCE.linear(x, plain)
    assert_rows_close(TRITON.linear(x, weight), expected, FP8_TOLERANCE)
    assert_rows_close(TRITON.linear_terms(x, weight).total(), expected.float(), FP8_TOLERANCE)


@pytest.mark.parametrize(("rows", "n", "k"), [(3, 144, 256), (70, 64, 96), on_gpu(128, 576, 7168)])
def test_triton_takes_partial_blocks(rows, n, k):
    x, parts = Rows(uneven(rows, k)), [Fp8.quantize(uneven(n, k))]
    expected, weight = REFERENCE.linear(x, REFERENCE.pack(parts, HALF)), TRITON.pack(parts, HALF)
    assert_rows_close(TRITON.linear(x, weight), expected, FP8_TOLERANCE)
    assert_rows_close(TRITON.linear_terms(x, weight).total(), expected.float(), FP8_TOLERANCE)


@pytest.mark.parametrize("block_m", [16, 128])  # the second rescales its sums in place
def test_triton_takes_blocks_whose_scales_are_far_apart(block_m):
    """Real checkpoints hold nearly dead weights, and activations can be all zero."""
    sizes = torch.tensor([1e-36, 1e3, 0, 1e-30, 1, 1e-20], device=DEVICE).repeat_interleave(128)
    x, parts = normal(4, 768, dtype=HALF), [Fp8.quantize(normal(128, 768) * sizes / 30)]
    x[1], x[2, :256], x[3, 256:] = 0, 0, 0
    expected = REFERENCE.linear(Rows(x), REFERENCE.pack(parts, HALF))
    weight = TRITON.pack(parts, HALF)
    settings = gpu.default_settings(4, weight) | {"block_m": block_m}
    table = Table({gpu.table_key(weight): {4: settings}})
    assert_rows_close(gpu.linear(Rows(x), weight, table), expected, FP8_TOLERANCE)
    assert table.used


def test_triton_refuses_a_partial_block_between_two_matrices():
    with pytest.raises(InputError, match="one has 100"):
        TRITON.pack([Fp8.quantize(normal(100, 128))] * 2, HALF)


@given(seed=st.integers(0, 999), exponent=st.integers(-20, 20), width=st.sampled_from([128, 300]))
def test_the_reference_rounds_inputs_as_a_cast_to_e4m3_does(seed, exponent, width):
    torch.manual_seed(seed)
    x = torch.randn(5, width) * torch.randn(5, width).mul(3).exp() * 2.0**exponent
    weight = REFERENCE.pack([Fp8.quantize(torch.randn(4, width))], torch.bfloat16)
    expected = []
    for group in x.split(128, dim=1):
        scale = group.abs().amax(1, keepdim=True) / 448
        expected.append((group / scale).to(torch.float8_e4m3fn).float() * scale)
    assert torch.equal(round_input(x, weight), torch.cat(expected, dim=1))


@pytest.mark.parametrize("rows", [0, 1, 16, 77])
def test_the_reference_in_bf16_is_a_matrix_product(rows):
    x, weight = torch.randn(rows, 96).bfloat16(), torch.randn(50, 96).bfloat16()
    actual = REFERENCE.linear(Rows(x), REFERENCE.pack([Bf16(weight)], torch.bfloat16))
    torch.testing.assert_close(actual, (x.double() @ weight.double().T).bfloat16())
