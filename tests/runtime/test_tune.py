"""What a model gives the tuner. Nothing is timed."""

import numpy as np
import pytest

from bringup.kernels import problems
from bringup.runtime import tune
from bringup.runtime.models import describe
from tests.checkpoints import FP8
from tests.tiny import deepseek_v3_config, qwen3_5_config

MODELS = {
    "deepseek": (
        deepseek_v3_config,
        ["experts fp8 slots=1 hidden=128 width=256", "linear fp8 N=256 K=128"],
    ),
    "qwen": (
        lambda: qwen3_5_config(linear_key_head_dim=64, linear_value_head_dim=64),
        ["delta_net heads=4 size=64", "linear fp8 N=768 K=128", "linear fp8 N=128 K=256"],
    ),
}


@pytest.mark.parametrize(("config", "own"), MODELS.values(), ids=MODELS)
def test_every_kind_of_layer_is_tuned(config, own, monkeypatch):
    monkeypatch.setattr(problems, "DEVICE", "cpu")
    monkeypatch.setattr(problems, "activations", lambda *sizes: None)
    model = describe(config().to_dict())
    target = tune.Target(model, FP8, 6, 2, np.ones((len(model.moe_layers), model.moe.experts)))
    keys = {next(op).key for op in tune._problems(target)}
    assert {*own, *(f"experts fp8 slots={n} hidden=128 width=128" for n in (1, 6))} <= keys
