from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bringup.kernels.linear import Rows
from bringup.kernels.ops import REFERENCE
from bringup.kernels.route import Groups, Router
from bringup.runtime.eplb.replicas import replica_tables
from tests.kernels.harness import DEVICE, HALF, TRITON, normal, on_gpu


def router_of(weight, placement, top_k, ranks=1, turns_from=0, **options):
    replicas, counts = (torch.tensor(t, device=DEVICE) for t in replica_tables(placement, ranks))
    return Router(weight, top_k, replicas, counts, turns_from, torch.ones_like(counts), **options)


def batch_of(rows, padding=0):
    slots = torch.tensor([*range(rows), *[-1] * padding], dtype=torch.int32, device=DEVICE)
    return SimpleNamespace(slots=slots, widest=rows + padding)


@pytest.mark.parametrize("turns_from", [0, 10**6])
@pytest.mark.parametrize(
    ("rows", "hidden", "experts", "slots", "top_k", "gates"),
    [
        (5, 192, 10, 10, 3, 0),
        (35, 256, 256, 256, 8, 1),
        (9, 128, 512, 576, 10, 1),
        on_gpu(700, 4096, 512, 576, 10, 1),
    ],
)
def test_triton_matches_the_reference(rows, hidden, experts, slots, top_k, gates, turns_from):
    rng = np.random.default_rng(0)
    placement = rng.permutation([*range(experts), *rng.integers(40, size=slots - experts)])
    # Few distinct values make the sums exact in any order, and many of them tie.
    weight = normal(experts + gates, hidden, dtype=HALF).round() / 16
    x = Rows(normal(rows + 3, hidden, dtype=HALF).round())
    x.values[0] = 0
    bias, results = None if gates else normal(experts, dtype=HALF).round(), []
    for ops in TRITON, REFERENCE:
        router = router_of(weight, placement, top_k, turns_from=turns_from, bias=bias)
        routes, gate = ops.route(x, router, batch_of(rows, padding=3))
        assert (router.load - 1).sum() == rows * top_k
        assert (routes.slots[rows:] == -1).all() and not routes.weights[rows:].any()
        results.append((routes.slots, routes.weights, gate, router.load))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("bias", [0, -2])  # the second makes every score for choosing negative
@pytest.mark.parametrize(
    ("experts", "total", "kept", "top_k"), [(256, 8, 4, 8), (12, 3, 2, 5), (10, 1, 1, 3)]
)
def test_triton_chooses_within_groups_as_the_reference_does(experts, total, kept, top_k, bias):
    weight, x = normal(experts, 128, dtype=HALF, std=0.1), Rows(normal(14, 128, dtype=HALF))
    groups = Groups(total, kept, 2.5, normal(experts, dtype=torch.float32, std=0.2) + bias)
    router = router_of(weight, np.arange(experts), top_k, groups=groups)
    ours, theirs = (ops.route(x, router, batch_of(12, padding=2))[0] for ops in (TRITON, REFERENCE))
    torch.testing.assert_close(ours, theirs)
    assert all(len(set(row)) <= kept for row in (ours.slots // (experts // total)).tolist())


@pytest.mark.parametrize("ops", [TRITON, REFERENCE], ids=lambda ops: ops.name)
@pytest.mark.parametrize("copies", [2, 3, 5, 8])
def test_a_large_batch_splits_a_hot_expert_evenly_and_a_small_one_not_at_all(ops, copies):
    placement = np.array([[0, 1 + rank] for rank in range(copies)]).ravel()
    weight = torch.zeros(1 + copies, 64, dtype=HALF, device=DEVICE).index_fill(
        0, torch.tensor(0, device=DEVICE), 1
    )
    router = router_of(weight, placement, top_k=1, ranks=copies, turns_from=2 * copies)

    def shares(rows):
        x = Rows(torch.ones(rows, 64, dtype=HALF, device=DEVICE))
        slots = ops.route(x, router, batch_of(rows))[0].slots.flatten()
        return slots.bincount(minlength=2 * copies)[::2].tolist()

    assert shares(2 * copies) == [2] * copies
    assert sorted(shares(copies)) == [*[0] * (copies - 1), copies]
