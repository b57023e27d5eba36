from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bringup.kernels.ops import REFERENCE
from bringup.runtime.layers.moe import make_router
from tests.kernels.harness import DEVICE, TRITON, normal


@pytest.mark.parametrize(
    ("experts", "slots", "top_k"), [(10, 10, 3), (256, 256, 8), (512, 576, 10)]
)
def test_triton_matches_the_reference(experts, slots, top_k):
    rng = np.random.default_rng(0)
    placement = rng.permutation([*range(experts), *rng.integers(20, size=slots - experts)])
    router = make_router(placement, top_k, DEVICE)
    logits = normal(12, experts)
    logits[:6] = logits[:6].round()  # ties, and both zeros
    logits[6:9, :20] += 3  # the experts with replicas
    batch = SimpleNamespace(slots=torch.tensor([*range(11), -1], dtype=torch.int32, device=DEVICE))
    actual, expected = TRITON.route(logits, router, batch), REFERENCE.route(logits, router, batch)
    assert torch.equal(actual.slots, expected.slots)
    torch.testing.assert_close(actual.weights, expected.weights)


def test_rows_take_turns_among_an_experts_replicas():
    router = make_router(np.array([0, 1, 2, 1, 1]), 1, "cpu")
    logits, batch = torch.tensor([[0.0, 1.0, 0.0]] * 4), SimpleNamespace(slots=torch.arange(4))
    assert REFERENCE.route(logits, router, batch).slots.flatten().tolist() == [1, 3, 4, 1]
