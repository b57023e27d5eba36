import itertools
import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bringup.kernels import search
from bringup.kernels.search import Problem, climb

SPACE = {"a": (1, 2, 3, 4), "b": (1, 2, 3), "c": (1, 2, 3, 4, 5)}
START = {"a": 1, "b": 1, "c": 1}


@given(seed=st.integers(0, 999))
def test_settings_that_do_not_interact_all_reach_their_best(seed):
    rng, timed = random.Random(seed), []
    costs = {
        name: dict(zip(v, rng.sample(range(1, 9), len(v)), strict=True))
        for name, v in SPACE.items()
    }

    def cost(settings):
        return sum(costs[name][value] for name, value in settings.items())

    def time_all(candidates):
        timed.extend(tuple(candidate.values()) for candidate in candidates)
        return [cost(candidate) for candidate in candidates]

    every = [dict(zip(SPACE, point, strict=True)) for point in itertools.product(*SPACE.values())]
    assert climb(SPACE, [START], time_all)[0] == min(every, key=cost)
    assert len(set(timed)) == len(timed) < len(every)


def searched(monkeypatch, times, wrong=()):
    """Over one setting, with a made-up time for each of its values."""

    def check(table):
        return torch.tensor([1.0 + (table.settings("op", 1)["a"] in wrong)]), torch.ones(1)

    monkeypatch.setattr(search, "_time", lambda _, settings: times[settings["a"]])
    problem = Problem("op", 1, {"a": tuple(times)}, {"a": 1}, [lambda table: None], check)
    return search.search(problem, hint=None)


def test_a_faster_candidate_with_a_wrong_output_loses(monkeypatch):
    outcome = searched(monkeypatch, {1: 10, 2: 5, 3: 8, 4: math.inf}, wrong=[2])
    assert outcome == ({"a": 3}, 10, 8)


def test_a_gain_within_the_noise_keeps_the_default(monkeypatch):
    assert searched(monkeypatch, {1: 10, 2: 9.95}) == ({"a": 1}, 10, 10)


def test_an_op_that_is_always_wrong_fails(monkeypatch):
    with pytest.raises(RuntimeError, match="op differs from its reference at 1 tokens"):
        searched(monkeypatch, {1: 10, 2: 5}, wrong=[1, 2])
