"""Seeded weights."""

import numpy as np
import pytest
import torch

from bringup.runtime.config import ModelSource, RandomWeights
from bringup.runtime.models import describe
from bringup.runtime.weights import open_weights
from tests.tiny import FAMILIES, qwen3_5_config


def seeded(model, skew):
    return open_weights(ModelSource(model, RandomWeights(routing_skew=skew)), torch.device("cpu"))


@pytest.mark.parametrize(("skew", "active"), [(0, 251), (0.25, 205)])
def test_skew_sets_how_many_experts_128_tokens_use(skew, active):
    config = qwen3_5_config(hidden_size=2048, num_experts=256, num_experts_per_tok=8)
    model = describe(config.to_dict())
    batches = torch.randn(4, 128, 2048, generator=torch.Generator().manual_seed(0))
    weights, counts = seeded(model, skew), []
    for layer in range(8):
        router = weights.tensor(model.moe.weights(model.layer_name(layer), 2048)["router"])
        counts += [len(each.unique()) for each in (batches @ router.float().T).topk(8).indices]
    assert np.mean(counts) == pytest.approx(active, abs=5)


@pytest.mark.parametrize("family", FAMILIES)
def test_skew_changes_only_the_routers_and_alike_on_every_rank(family):
    model = describe(FAMILIES[family][1]().to_dict())
    even, skewed, changed = seeded(model, 0), seeded(model, 0.25), []
    for weight in model.weights(experts=[0]):
        values = skewed.tensor(weight)
        assert torch.equal(values, seeded(model, 0.25).tensor(weight))
        if not torch.equal(values, even.tensor(weight)):
            changed.append(weight.name)
    assert changed == [f"{model.layer_name(n)}.{model.moe.names.router}" for n in model.moe_layers]
