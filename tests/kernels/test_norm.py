import pytest
import torch

from bringup.kernels.norm import Norm
from bringup.kernels.ops import REFERENCE
from tests.kernels.harness import FP8_TOLERANCE, TRITON, assert_rows_close, normal


@pytest.mark.parametrize(
    ("hidden", "branches", "fp8"), [(200, 0, False), (384, 1, True), (2048, 2, True)]
)
def test_triton_matches_the_reference(hidden, branches, fp8):
    norm = Norm(normal(hidden, dtype=torch.float32), 1e-5, 0.6, fp8)
    inputs = normal(5, hidden), [normal(5, hidden) for _ in range(branches)], norm
    (total, out), (expected_total, expected) = TRITON.add_norm(*inputs), REFERENCE.add_norm(*inputs)
    assert_rows_close(total, expected_total)
    assert_rows_close(out.values, expected.values)
    if fp8:
        codes, scales = out.fp8
        decoded = codes.float() * scales.repeat_interleave(128, dim=1)
        assert_rows_close(decoded, expected.values.float(), FP8_TOLERANCE + 0.01)
