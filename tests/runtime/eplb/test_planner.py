import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from bringup.errors import InputError
from bringup.runtime.eplb.placement import Placement
from bringup.runtime.eplb.planner import balance, check_slots, default_slots, plan


def greedy(tokens, slots, ranks):
    """The balance of the usual planner: replicate the busiest, then fill the lightest rank."""
    copies = np.ones(len(tokens), int)
    for _ in range(slots - len(tokens)):
        copies[np.argmax(tokens / copies)] += 1
    held = [[] for _ in range(ranks)]
    for share in sorted(np.repeat(tokens / copies, copies), reverse=True):
        min((rank for rank in held if len(rank) < slots // ranks), key=sum).append(share)
    return max(map(sum, held)) * ranks / tokens.sum()


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 2, 7, 100, 10**9]), min_size=1, max_size=24), st.data())
def test_every_expert_is_placed_and_never_twice_on_a_rank(tokens, data):
    experts = len(tokens)
    ranks = data.draw(st.integers(1, 9))
    per_rank = data.draw(st.integers(-(-experts // ranks), experts))
    placement = plan(np.array([tokens]), per_rank * ranks, ranks)
    assert set(placement.experts[0]) == set(range(experts))
    assert all(len(set(placement.on_rank(0, rank))) == per_rank for rank in range(ranks))


@pytest.mark.parametrize("spares", [False, True])
@pytest.mark.parametrize(("experts", "ranks"), [(32, 2), (32, 3), (128, 6), (256, 8), (512, 64)])
def test_as_balanced_as_the_greedy_planner(experts, ranks, spares):
    load = np.random.default_rng(0).lognormal(6, 0.8, (8, experts)).round()
    slots = default_slots(experts, ranks, spares)
    theirs = np.mean([greedy(tokens, slots, ranks) for tokens in load])
    assert balance(load, plan(load, slots, ranks)).mean() <= theirs + 0.001


def test_balance_splits_an_expert_among_its_replicas():
    load = np.array([[60, 30, 10], [0, 0, 0]])
    placement = Placement(np.array([[0, 1, 0, 2]] * 2), ranks=2)
    assert balance(load, placement).tolist() == [60 / 50, 1]


def test_an_expert_that_outweighs_a_rank_is_spread_over_all():
    load = np.array([[1000, 1, 1, 1, 1]])
    assert balance(load, plan(load, 8, 4)).tolist() == [1]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(2, 4), st.integers(1, 3), st.booleans(), st.data())
def test_an_expert_or_a_group_stays_on_one_node(nodes, ranks_a_node, grouped, data):
    groups = 2 * nodes if grouped else None
    experts = 3 * groups if grouped else data.draw(st.integers(nodes, 24))
    ranks = nodes * ranks_a_node
    fewest, most = -(-experts // ranks), experts // nodes
    assume(fewest <= most)
    per_rank = data.draw(st.integers(fewest, most))
    load = data.draw(arrays(int, (1, experts), elements=st.sampled_from([0, 1, 7, 100])))
    placement = plan(load, per_rank * ranks, ranks, nodes, groups)
    assert set(placement.experts[0]) == set(range(experts))
    assert all(len(set(placement.on_rank(0, rank))) == per_rank for rank in range(ranks))
    units = placement.experts.reshape(nodes, -1) // (3 if grouped else 1)
    assert sum(len(set(node)) for node in units) == (groups or experts)


def test_nodes_get_equal_loads():
    load = np.random.default_rng(0).lognormal(6, 0.8, (4, 250))
    assert balance(load, plan(load, 288, 16, nodes=4)).max() < 1.001
    by_group = np.array([[5, 4, 2, 1]]).repeat(2, axis=1)
    assert balance(by_group, plan(by_group, 8, 4, nodes=2, groups=4)).tolist() == [1]


@pytest.mark.parametrize(
    ("nodes", "groups", "message"),
    [(3, None, "not divide"), (2, 6, "groups is 6"), (4, 2, "groups is 2"), (4, None, "too few")],
)
def test_nodes_that_do_not_fit(nodes, groups, message):
    with pytest.raises(InputError, match=message):
        plan(np.ones((1, 32)), 36, 4, nodes, groups)


def test_default_slots():
    assert default_slots(512, 4, spares=True) == 576
    assert default_slots(32, 1, spares=True) == 32
    assert default_slots(10, 4, spares=False) == 12
    for experts in range(1, 40):
        for ranks in range(1, experts + 1):
            check_slots(default_slots(experts, ranks, spares=True), experts, ranks)


@pytest.mark.parametrize(
    ("slots", "ranks", "message"),
    [(30, 2, "fewer than"), (0, 2, "fewer than"), (35, 2, "not divide"), (36, 1, "more than 1")],
)
def test_slots_that_do_not_fit(slots, ranks, message):
    with pytest.raises(InputError, match=f"eplb.slots is {slots}.*{message}"):
        plan(np.ones((1, 32)), slots, ranks)
