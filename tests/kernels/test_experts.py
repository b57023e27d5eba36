import pytest
import torch

from bringup.kernels.formats import FORMATS
from bringup.kernels.linear import Rows
from bringup.kernels.ops import REFERENCE
from bringup.kernels.route import Routes
from tests.kernels.harness import (
    DEVICE,
    FP8_TOLERANCE,
    HALF,
    TRITON,
    assert_rows_close,
    normal,
    on_gpu,
)
from tests.kernels.test_linear import uneven

TOLERANCES = {"bf16": 0.015, "fp8": 2 * FP8_TOLERANCE, "nvfp4": 0.015, "mxfp4": 0.015}


@pytest.mark.parametrize("name", ["bf16", "fp8", on_gpu("nvfp4"), on_gpu("mxfp4")])
@pytest.mark.parametrize(
    ("slots", "top_k", "hidden", "width", "row_counts"),
    [
        (5, 3, 256, 128, (1, 40)),
        (1, 1, 128, 256, (70,)),
        on_gpu(256, 8, 2048, 512, (1, 5, 128, 700, 4099)),
        on_gpu(1, 1, 2048, 512, (1, 5, 128, 4099)),
        on_gpu(36, 10, 4096, 1024, (1, 128, 1500)),
    ],
)
def test_triton_matches_the_reference(name, slots, top_k, hidden, width, row_counts):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    mlps = [[FORMATS[name].quantize(uneven(*shape)) for shape in shapes] for _ in range(slots)]
    packed = {ops: ops.pack_experts(mlps, HALF) for ops in (TRITON, REFERENCE)}
    for rows in row_counts:
        # Some slots are far busier than others, and the two at the ends are another rank's.
        scores = normal(rows, slots + 2, dtype=torch.float32) + normal(slots + 2, std=0.7)
        chosen = scores.topk(top_k).indices.int() - 1
        x, routes = (
            Rows(normal(rows, hidden, dtype=HALF)),
            Routes(chosen, torch.rand(rows, top_k, device=DEVICE)),
        )
        actual, expected = (ops.experts(x, routes, weights) for ops, weights in packed.items())
        assert_rows_close(actual, expected, TOLERANCES[name])
