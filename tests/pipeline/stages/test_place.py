import json

import pytest
import yaml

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


SKEWED = [[45] * 5 + [15] * 5] * 2


def saved(file, **content):
    file.write_text(json.dumps(content))
    return str(file)


def place(setup, folder):
    """The metrics, what the stage said, and the engine's placement."""
    Place().check(setup)
    inputs, said = dict.fromkeys(Place().inputs(setup), folder), []
    metrics = Place().run(Context(setup, folder, inputs, None, said.append, None))
    placement = Place().configure(EngineConfig(MODEL, setup.ranks), folder).placement
    assert placement.slots_per_rank == setup.slots_per_rank
    return metrics, " ".join(said), placement


# On two ranks, two busy experts are split, and one rank has two of the other three: 165 of 300.
@pytest.mark.parametrize(("ranks", "slots", "balances"), [(1, 10, (1, 1)), (2, 12, (1.5, 1.1))])
@pytest.mark.parametrize("recorded", [True, False])
def test_it_plans_from_a_recording_or_a_file(tmp_path, ranks, slots, balances, recorded):
    load = saved(tmp_path / "load_halves.json", logical_count=[SKEWED, SKEWED])
    setup = setup_of(ranks, load=None if recorded else load)
    assert Place().inputs(setup) == ("record",) * recorded
    metrics, said, placement = place(setup, tmp_path)
    assert (metrics["recorded_tokens"], metrics["held_out_tokens"], said) == (200, 100, "")
    for name in ("recorded", "held_out"):
        assert (metrics[f"{name}_balance_no_eplb"], metrics[f"{name}_balance"]) == balances
    assert placement.experts.shape == (2, slots)


def test_the_held_out_tokens_play_no_part_in_their_plan(tmp_path):
    first, second = [[100] + [1] * 9] * 2, [[0] * 9 + [100]] * 2
    load = saved(tmp_path / "load.json", logical_count=[first, second])
    metrics, _, _ = place(setup_of(2, load=load), tmp_path)
    assert metrics["held_out_balance"] == 2
    assert metrics["recorded_balance"] < 1.01


def test_it_says_when_nothing_can_be_held_out(tmp_path):
    load = saved(tmp_path / "load.json", logical_count=SKEWED)
    metrics, said, _ = place(setup_of(2, load=load), tmp_path)
    assert "no held-out balance" in said and "load.json has only one step" in said
    assert metrics["held_out_tokens"] == 0 and "held_out_balance" not in metrics


@pytest.mark.parametrize("measured", [False, True])
def test_a_ready_placement_is_used_as_it_is(tmp_path, measured):
    rows = [[0, 0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9]] * 2
    setup = setup_of(
        2,
        placement=saved(tmp_path / "map.json", physical_to_logical_map=rows),
        load=saved(tmp_path / "load.json", logical_count=[SKEWED] * 2) if measured else None,
    )
    assert Place().inputs(setup) == ()
    metrics, _, placement = place(setup, tmp_path)
    assert placement.experts.tolist() == rows
    assert metrics.get("recorded_balance") == (1.5 if measured else None)
    assert "held_out_balance" not in metrics


def test_the_settings_for_rebalancing_are_passed_on(tmp_path):
    load = saved(tmp_path / "load.json", logical_count=SKEWED)
    setup = setup_of(4, load=load, nodes=2, groups=2, layer_updates_per_iter=3)
    _, _, placement = place(setup, tmp_path)
    assert (placement.nodes, placement.groups) == (2, 2)
    assert len(set(placement.experts[0, :6] // 5)) == 1
    assert yaml.safe_load((tmp_path / "placement.yaml").read_text())["layer_updates_per_iter"] == 3


def test_bad_settings_are_refused_before_anything_runs(tmp_path):
    ready = saved(tmp_path / "map.json", physical_to_logical_map=[list(range(10))] * 2)
    for settings, message in [
        ({"slots": 11}, "slots is 11"),
        ({"nodes": 3}, "nodes is 3"),
        ({"nodes": 0}, "nodes=0 must be at least 1"),
        ({"load": str(tmp_path / "absent.json")}, r"absent\.json: No such file"),
        ({"load": ready}, "give a placement as eplb.placement"),
        ({"placement": ready, "slots": 12}, r"slots is 12, but .*map\.json has 10"),
    ]:
        with pytest.raises(InputError, match=message):
            Place().check(setup_of(2, **settings))
    with pytest.raises(InputError, match="slots needs eplb=static"):
        Eplb("none", slots=12)
