import math
import random
from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from bringup.kernels.search import REPLAYS, Case, search

SPACE = {"a": (1, 2, 3, 4), "b": (1, 2, 3), "c": (1, 2, 3, 4, 5)}
CASE = Case("op", 1, SPACE, {"a": 1, "b": 1, "c": 1})
EVERY = [dict(zip(SPACE, point, strict=True)) for point in product(*SPACE.values())]
seeds = st.integers(0, 999)


class Clock:
    """A timer that looks its times up."""

    def __init__(self, cost, wrong=(), pruned=()):
        self.cost, self.wrong, self.pruned = cost, wrong, pruned
        self.compiled, self.timed = [], []

    def prepare(self, candidates):
        self.compiled += candidates
        return [each for each in candidates if each not in self.pruned]

    def time(self, settings, replays):
        self.timed.append((settings, replays))
        return self.cost(settings)

    def is_right(self, settings):
        return settings not in self.wrong


def over_one_setting(times, wrong=(), **options):
    """Each value has one time, or a list of those that its timings give in turn."""

    def cost(settings):
        own = times[settings["a"]]
        return own.pop(0) if isinstance(own, list) else own

    clock = Clock(cost, [{"a": value} for value in wrong])
    return search(Case("op", 1, {"a": tuple(times)}, {"a": 1}), clock, **options), clock


@given(seeds)
def test_settings_that_do_not_interact_all_reach_their_best(seed):
    rng = random.Random(seed)
    costs = {name: rng.sample(range(1, 9), 6) for name in SPACE}
    clock = Clock(lambda settings: sum(costs[name][value] for name, value in settings.items()))
    assert search(CASE, clock).settings == min(EVERY, key=clock.cost)
    assert len(clock.compiled) == sum(each in clock.compiled for each in EVERY) < len(EVERY)


@given(seeds)
def test_on_any_terrain_the_winner_works_and_a_second_search_loses_nothing(seed):
    rng = random.Random(seed)
    times = [rng.choice([math.inf, *[rng.uniform(1, 9)] * 4]) for _ in EVERY]
    times[0] = rng.uniform(1, 9)
    wrong, pruned = rng.sample(EVERY[1:], 12), rng.sample(EVERY[1:], 12)
    clock = Clock(lambda settings: times[EVERY.index(settings)], wrong, pruned)
    first = search(CASE, clock, rng.sample(EVERY, 2))
    second = search(CASE, clock, holder=first.settings)
    assert second.tuned_us <= first.tuned_us <= first.default_us == times[0]
    for outcome in first, second:
        assert outcome.settings not in wrong and outcome.tuned_us == clock.cost(outcome.settings)
    assert not any(settings in pruned for settings, _ in clock.timed)


@given(seeds)
def test_under_noise_a_bowl_is_searched_to_within_three_percent(seed):
    rng = random.Random(seed)
    best = rng.choice(EVERY)

    def cost(settings):
        a, b, c = (settings[name] - best[name] for name in SPACE)
        return 100 + 6 * (a - b) ** 2 + 2 * (a * a + c * c)  # a valley along which a and b move

    clock = Clock(lambda settings: cost(settings) * rng.uniform(0.997, 1.003))
    assert cost(search(CASE, clock, holder=search(CASE, clock).settings).settings) <= 103


def test_only_the_second_search_finds_settings_that_gain_together():
    pair = {"a": 2, "b": 2, "c": 1}
    clock = Clock(lambda settings: 5 if settings == pair else 10 + (settings != CASE.default))
    assert search(CASE, clock).settings == CASE.default
    assert search(CASE, clock, holder=CASE.default) == (pair, 10, 5)


def test_a_hint_leads_where_no_climb_would():
    far = {"a": 4, "b": 3, "c": 5}
    clock = Clock(lambda settings: 5 if settings == far else 10 + (settings != CASE.default))
    assert search(CASE, clock, [far]).settings == far


def test_a_default_outside_the_space_is_a_start():
    case = CASE._replace(default={"a": 0, "b": 9, "c": 1})
    outcome = search(case, Clock(lambda s: 20 - s["a"] + s["b"] + s["c"]), holder=case.default)
    assert outcome == ({"a": 4, "b": 1, "c": 1}, 30, 18)


def test_a_slow_candidate_gets_only_a_glance():
    _, clock = over_one_setting({1: 10, 2: 11, 3: 10.2})
    assert {s["a"] for s, replays in clock.timed if replays == REPLAYS} == {1, 3}


def test_a_faster_candidate_with_a_wrong_output_loses():
    outcome, _ = over_one_setting({1: 10, 2: 5, 3: 8, 4: math.inf}, wrong=[2])
    assert outcome == ({"a": 3}, 10, 8)


def test_a_gain_that_a_fresh_timing_does_not_show_keeps_the_default():
    for default, challenger in [
        (10, 9.95),  # too small
        (10, [5, 5, *[10] * 5]),  # luck
        ([10, 10, 8, 9, 10, 11, 12], 9.5),  # within the default's own spread
    ]:
        assert over_one_setting({1: default, 2: challenger})[0] == ({"a": 1}, 10, 10)


def test_one_outlier_does_not_hide_a_gain():
    assert over_one_setting({1: 10, 2: [8, 8, 8, 30, 8, 8, 8]})[0] == ({"a": 2}, 10, 8)


def test_the_holder_stays_unless_it_is_beaten_by_more_than_the_noise():
    assert over_one_setting({1: 10, 2: 8, 3: 7.99}, holder={"a": 2})[0] == ({"a": 2}, 10, 8)


def test_a_default_that_does_not_work_is_replaced_even_by_slower_settings():
    assert over_one_setting({1: math.inf, 2: 12})[0] == ({"a": 2}, None, 12)
    assert over_one_setting({1: 10, 2: 12}, wrong=[1])[0] == ({"a": 2}, None, 12)
    assert over_one_setting({1: 10, 2: 5}, wrong=[1, 2])[0] is None
