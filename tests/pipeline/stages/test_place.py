import json

import pytest

from bringup.errors import InputError
from bringup.pipeline.setup import Eplb, Quant, Setup
from bringup.pipeline.stage import Context
from bringup.pipeline.stages.place import Place
from bringup.runtime.config import EngineConfig, ModelSource, RandomWeights
from bringup.runtime.models import describe
from tests.tiny import granite_config

MODEL = ModelSource(describe(granite_config().to_dict()), RandomWeights())


def setup_of(ranks, **eplb):
    return Setup("tiny", {}, MODEL, "key", {}, Quant(), Eplb("static", **eplb), ranks, "cpu")


@pytest.fixture
def load(tmp_path):
    (tmp_path / "load.json").write_text(json.dumps({"logical_count": [[45] * 5 + [15] * 5] * 2}))
    return tmp_path / "load.json"


# On two ranks, two busy experts are split, and one rank has two of the other three: 165 of 300.
@pytest.mark.parametrize(("ranks", "slots", "balances"), [(1, 10, (1, 1)), (2, 12, (1.5, 1.1))])
@pytest.mark.parametrize("recorded", [True, False])
def test_it_plans_from_a_recording_or_a_file(load, tmp_path, ranks, slots, balances, recorded):
    setup = setup_of(ranks, load=None if recorded else str(load))
    Place().check(setup)
    inputs = dict.fromkeys(Place().inputs(setup), load.parent)
    assert list(inputs) == ["record"] * recorded
    metrics = Place().run(Context(setup, tmp_path, inputs, None, print, None))
    assert metrics["recorded_tokens"] == 100
    assert (metrics["recorded_balance_no_eplb"], metrics["recorded_balance"]) == balances
    placement = Place().configure(EngineConfig(MODEL, ranks), tmp_path).placement
    assert placement.experts.shape == (2, slots)
    assert placement.slots_per_rank == setup.slots_per_rank


def test_bad_settings_are_refused_before_anything_runs(tmp_path):
    with pytest.raises(InputError, match="slots is 11"):
        Place().check(setup_of(2, slots=11))
    with pytest.raises(InputError, match=r"absent\.json: No such file"):
        Place().check(setup_of(2, load=str(tmp_path / "absent.json")))
    with pytest.raises(InputError, match="need eplb=static"):
        Eplb("none", slots=12)
