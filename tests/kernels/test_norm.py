import pytest
import torch

from bringup.kernels.norm import Norm
from bringup.kernels.ops import REFERENCE
from bringup.kernels.terms import Terms
from tests.kernels.harness import TRITON, assert_outputs_close, assert_rows_close, normal


@pytest.mark.parametrize(
    ("hidden", "branches", "fp8"), [(200, 0, False), (384, 1, True), (2048, 2, True)]
)
def test_triton_matches_the_reference(hidden, branches, fp8):
    norm = Norm(normal(hidden, dtype=torch.float32), 1e-5, 0.6, fp8)
    weighted = Terms(normal(5, 3, hidden), normal(5, 3, dtype=torch.float32).relu())
    weighted.values[weighted.weights == 0] = torch.nan
    inputs = normal(5, hidden), [weighted, Terms(normal(5, 2, hidden))][:branches], norm
    (total, out), (expected_total, expected) = TRITON.add_norm(*inputs), REFERENCE.add_norm(*inputs)
    assert_rows_close(total, expected_total)
    assert_outputs_close(out, expected)
    assert bool(out.fp8) == fp8
