import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from benchmarks import planners
from bringup.runtime.eplb.placement import Placement
from bringup.runtime.eplb.planner import balance, plan, replan

RNG = np.random.default_rng(0)
LOAD = RNG.lognormal(6, 0.6, (12, 512))
DRIFTED = LOAD * RNG.lognormal(0, 0.075, LOAD.shape)  # 3% in total variation


@st.composite
def cases(draw):
    """A load, and any placement that a user's file could hold."""
    experts, nodes = draw(st.integers(2, 16)), draw(st.integers(1, 2))
    ranks = nodes * draw(st.integers(nodes, 4))
    slots = ranks * draw(st.integers(-(-experts // ranks), experts // nodes))
    spares = st.lists(
        st.integers(0, experts - 1), min_size=slots - experts, max_size=slots - experts
    )
    rows = [draw(st.permutations([*range(experts), *draw(spares)])) for _ in range(2)]
    load = draw(arrays(int, (2, experts), elements=st.sampled_from([0, 0, 1, 2, 7, 100, 10**9])))
    return load, Placement(np.array(rows), ranks, nodes)


def moved(old, new):
    return (old.experts != new.experts).mean()


@settings(derandomize=True, max_examples=400, deadline=None)
@given(cases())
def test_any_placement_is_replanned_soundly(case):
    load, live = case
    untouched = live.experts.copy()
    new = replan(load, live)
    assert np.array_equal(live.experts, untouched)
    for layer, tokens in enumerate(load):
        assert set(new.experts[layer]) == set(range(len(tokens)))
        alone = replan(load[[layer]].astype(float), live.of_layers([layer]))
        assert np.array_equal(alone.experts[0], new.experts[layer])
        if not tokens.any():
            assert np.array_equal(new.experts[layer], live.experts[layer])
            continue
        by_rank = [(live.on_rank(layer, r), new.on_rank(layer, r)) for r in range(live.ranks)]
        for before, after in by_rank:
            assert len(set(after)) == len(after)
            assert all(before[slot] == e for slot, e in enumerate(after) if e in before)
        if all(len(set(before)) == len(before) for before, _ in by_rank):
            assert balance(load, new)[layer] <= balance(load, live)[layer]


@pytest.mark.parametrize(("ranks", "most_moved"), [(8, 0.01), (32, 0.05)])
def test_a_drift_is_mended_with_few_moves(ranks, most_moved):
    live = plan(LOAD, 576, ranks)
    assert moved(live, replan(LOAD, live)) == 0
    new = replan(DRIFTED, live)
    assert balance(DRIFTED, new).max() <= 1.01 < balance(DRIFTED, live).max()
    assert moved(live, new) <= most_moved
    assert moved(new, replan(DRIFTED, new)) == 0


def test_spares_follow_the_traffic():
    live = plan(np.array([[100] + [1] * 11]), 16, 4)
    load = np.array([[1] * 11 + [100]])
    new = replan(load, live)
    assert np.count_nonzero(new.experts == 11) == 4
    assert moved(live, new) <= 4 / 16


def test_two_slots_a_rank_are_as_balanced_as_from_scratch():
    first, second = np.random.default_rng(1).lognormal(6, 1.2, (2, 16, 32))
    new = replan(second, plan(first, 64, 32))
    assert (balance(second, new) <= 1.02 * balance(second, plan(second, 64, 32))).all()


def test_moves_stay_within_a_node_where_that_is_enough():
    def crossings(old, new):
        nodes = zip(old.experts.reshape(-1, 144), new.experts.reshape(-1, 144), strict=True)
        return sum(len(set(after) - set(before)) for before, after in nodes)

    live = plan(LOAD, 576, 32, nodes=4)
    new = replan(DRIFTED, live)
    assert balance(DRIFTED, new).max() <= 1.01
    assert sum(len(set(node)) for node in new.experts.reshape(-1, 144)) == LOAD.size
    assert crossings(live, new) < crossings(live, replan(DRIFTED, Placement(live.experts, 32))) / 2


def test_groups_change_nodes_whole():
    live = plan(np.array([[5, 4, 2, 1]]).repeat(2, axis=1), 8, 4, nodes=2, groups=4)
    load = np.array([[5, 1, 2, 4]]).repeat(2, axis=1)
    new = replan(load, live)
    assert sorted(sorted(node) for node in new.experts.reshape(2, 4).tolist()) == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
    ]


def test_the_benchmark_takes_steps_and_dense_layers_and_needs_no_vllm(
    tmp_path, monkeypatch, capsys
):
    step = [[0] * 512, LOAD[0].tolist()]
    (file := tmp_path / "load.json").write_text(json.dumps({"logical_count": [step, step]}))
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setattr(sys, "argv", ["", str(file), "--ranks=8", "--layers=2", "--repeats=1"])
    planners.main()
    *_, replanned, _, _ = capsys.readouterr().out.split()
    assert 1 <= float(replanned) <= 1.01


def test_planning_does_not_import_torch():
    code = "import sys, bringup.runtime.eplb.planner; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
