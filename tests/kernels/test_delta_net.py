import pytest
import torch

from bringup.kernels.delta_net import DeltaState, DeltaWeights
from bringup.kernels.norm import Norm
from bringup.kernels.ops import REFERENCE
from bringup.kernels.sizes import JOURNAL
from bringup.runtime.cache import Capacity
from tests.kernels.harness import (
    DEVICE,
    DTYPE,
    TRITON,
    assert_outputs_close,
    batches,
    normal,
    on_gpu,
)

SHORT = ([2, 135, 1], JOURNAL + 1, 70)
LONG = ([1, 2, 3, 63, 64, 65, 3000, 200, 700, *[5] * 20], 2 * JOURNAL + 3, 1000)


@pytest.mark.parametrize(
    ("key_heads", "heads", "size", "slots", "workload"),
    [
        (1, 2, 32, 2, SHORT),
        (1, 1, 128, 1, ([3], 2, 9)),
        on_gpu(16, 32, 128, 20, LONG),
        on_gpu(16, 64, 128, 20, LONG),
    ],
)
def test_triton_matches_the_reference(key_heads, heads, size, slots, workload):
    channels = (2 * key_heads + heads) * size
    weights = DeltaWeights(
        key_heads,
        conv=normal(4, channels, dtype=torch.float32, std=0.5),
        decay_rate=-torch.linspace(-5, 2, heads, device=DEVICE).exp(),
        dt_bias=normal(heads, dtype=torch.float32),
        norm=Norm(1 + normal(size, dtype=torch.float32, std=0.3), 1e-6, fp8_output=True),
    )
    ours, theirs = (DeltaState.allocate(slots, weights, DTYPE, DEVICE) for _ in range(2))
    for tensor in (*ours, *theirs):
        tensor.fill_(torch.nan)
    for batch in batches(*workload, Capacity(slots, pages=128)):
        rows, live = len(batch.slots), batch.slots >= 0
        inputs = normal(rows, channels + heads * size), normal(rows, 2 * heads), weights
        assert_outputs_close(
            TRITON.delta_net(*inputs, ours, batch),
            REFERENCE.delta_net(*inputs, theirs, batch),
            live,
            tolerance=1e-4 if torch.float32 == DTYPE else 0.03,
        )
