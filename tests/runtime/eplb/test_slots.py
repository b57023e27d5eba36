"""One layer's experts in their slots, with threads for ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from bringup.kernels.linear import Rows
from bringup.kernels.ops import REFERENCE
from bringup.runtime.config import ModelSource, RandomWeights
from bringup.runtime.eplb.placement import Placement
from bringup.runtime.eplb.planner import plan
from bringup.runtime.layers import moe
from bringup.runtime.layers.builder import Builder
from bringup.runtime.models import describe
from bringup.runtime.parallel import exchange
from bringup.runtime.weights import open_weights
from tests.kernels.harness import TRITON
from tests.tiny import gpt_oss_config, granite_config

CPU = torch.device("cpu")


def layer_of(config, placement, rank=0, layer=0, ops=REFERENCE, format="bf16", dtype=torch.float32):
    model = describe(config.to_dict())
    weights = open_weights(ModelSource(model, RandomWeights(formats={"expert": format})), CPU)
    build = Builder(model, weights, ops, exchange.Exchange(placement, rank), CPU, dtype, 64)
    return moe.Moe(layer, build)


def shuffled(seed, slots, ranks):
    return plan(np.random.default_rng(seed).zipf(1.5, (2, 10)), slots, ranks)


class Collectives:
    """Stands in for `torch.distributed`."""

    def __init__(self, ranks):
        self.own, self._sent = threading.local(), [None] * ranks
        self._barrier = threading.Barrier(ranks, timeout=120)

    def all_gather(self, received, message):
        self._sent[self.own.rank] = message
        self._barrier.wait()
        for target, source in zip(received, self._sent, strict=True):
            target.copy_(source)
        self._barrier.wait()

    def all_to_all_single(self, received, message):
        ranks = len(self._sent)
        self.all_gather(messages := message.new_empty(ranks, *message.shape), message)
        received.copy_(messages.chunk(ranks, dim=1)[self.own.rank].flatten(0, 1))


@pytest.mark.parametrize("turns_from", [0, 10**6])
@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("counts", [[3, 0, 9], [5, 0, 6, 1], [2, 7, 0, 0, 1, 4]])
def test_ranks_that_do_not_divide_the_experts_match_one(counts, planned, turns_from, monkeypatch):
    ranks, config = len(counts), granite_config()
    monkeypatch.setattr(exchange, "dist", collectives := Collectives(ranks))
    monkeypatch.setattr(moe, "TURNS_FROM_TOKENS", turns_from)
    placement = shuffled(0, 24, ranks) if planned else Placement.in_order(2, 10, ranks)
    x = torch.randn(sum(counts), config.hidden_size, generator=torch.Generator().manual_seed(0))

    def output(layer, rows, widest):
        batch = SimpleNamespace(slots=torch.arange(len(rows)), widest=widest)
        return layer(Rows(rows), batch)[0].total()

    def on_rank(rank):
        collectives.own.rank = rank
        return output(layer_of(config, placement, rank), x.split(counts)[rank], max(counts))

    with ThreadPoolExecutor(ranks) as pool:
        actual = torch.cat([*pool.map(on_rank, range(ranks))])
    expected = output(layer_of(config, Placement.in_order(2, 10, 1)), x, len(x))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * expected.abs().max())


def contents(layer):
    """Whatever its router and experts hold, so that a field that is added later is compared too."""
    leaves = tree_leaves((layer.router, layer.experts))
    return [leaf.float().numpy() if torch.is_tensor(leaf) else leaf for leaf in leaves]


@pytest.mark.parametrize("ops", [REFERENCE, TRITON], ids=lambda ops: ops.name)
@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4", "mxfp4"])
def test_layers_that_switch_together_hold_what_they_would_have_loaded(ops, format):
    """Both changes are read before either is applied, so they can share no buffer."""
    config = gpt_oss_config() if format == "mxfp4" else granite_config()  # the first has biases
    old, new = shuffled(0, 12, ranks=3), shuffled(1, 12, ranks=3)
    held, wanted = (
        [layer_of(config, placement, 1, layer, ops, format, torch.float16) for layer in range(2)]
        for placement in (old, new)
    )
    changes = [*map(moe.Moe.prepare, held, old.experts, new.experts)]
    for layer, change, loaded in zip(held, changes, wanted, strict=True):
        assert change.slots
        layer.apply(change)
        np.testing.assert_equal(contents(layer), contents(loaded))
