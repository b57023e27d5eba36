"""The search for one op's launch settings at one token count. It sees the GPU only as a `Timer`."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, product
from typing import NamedTuple, Protocol

from bringup.kernels.table import Settings, Space

NOISE = 0.01  # a smaller gain is not believed
MARGIN = 0.05  # a candidate that is this much behind at a glance is dropped
GLANCE, REPLAYS = 2, 7  # replays of a graph in a first timing, and in a full one
TURNS = 5  # of the fresh timing that decides


class Timer(Protocol):
    def prepare(self, candidates: list[Settings]) -> list[Settings]:
        """Compiles those that are worth timing, and returns them."""

    def time(self, settings: Settings, replays: int) -> float:
        """Microseconds; infinite if the settings do not run."""

    def is_right(self, settings: Settings) -> bool:
        """Whether the output is the reference's."""


class Unusable(Exception):
    """Settings that do not compile or load. They have done no harm."""


class Case(NamedTuple):
    key: str  # the op, its format and its shape
    tokens: int
    space: Space
    default: Settings  # may lie outside the space


class Outcome(NamedTuple):
    settings: Settings
    default_us: float | None  # None if the default does not work
    tuned_us: float


def search(
    case: Case, timer: Timer, hints: Sequence[Settings] = (), holder: Settings | None = None
) -> Outcome | None:
    """Climbs from the default and from what won at similar token counts. None if nothing works.

    Given the `holder`, an earlier search's winner, it looks further for settings that beat it.
    """
    race, known = Race(timer), [case.default, *filter(None, [holder])]
    race.enter([*known, *hints])
    moves = (_one_change, _two_steps) if holder else (_one_change,)
    least_gain = NOISE / 4 if holder else NOISE  # small gains add up, but each costs a round
    while any(
        race.enter(move(case.space, race.best or case.default)) > least_gain for move in moves
    ):
        pass
    return _confirm(timer, [*known, race.best]) if race.best else None


class Race:
    """The fastest right settings so far. No candidate is entered twice."""

    def __init__(self, timer: Timer) -> None:
        self.best: Settings | None = None
        self._timer, self._entered = timer, list[Settings]()
        self._best_us = self._glance_us = math.inf

    def enter(self, candidates: Iterable[Settings]) -> float:
        """The share of the best time that they take off."""
        new = [each for each in _distinct(candidates) if each not in self._entered]
        self._entered += new
        before = self._best_us
        glances = [(self._timer.time(each, GLANCE), each) for each in self._timer.prepare(new)]
        for glance, settings in sorted(glances, key=lambda pair: pair[0]):
            if glance >= self._glance_us * (1 + MARGIN):
                break
            us = self._timer.time(settings, REPLAYS)
            if us < self._best_us and self._timer.is_right(settings):
                # A glance can run slow, being cold, or fast, by luck.
                self.best, self._best_us, self._glance_us = settings, us, max(glance, us)
        return 1 - self._best_us / before if self._best_us < before else 0.0


def in_turns(timer: Timer, contenders: Sequence[Settings]) -> list[list[float]]:
    """Fresh times for each, sorted. Taking turns spreads the GPU's drift over all of them."""
    turns = [[timer.time(each, REPLAYS) for each in contenders] for _ in range(TURNS)]
    return [sorted(times) for times in zip(*turns, strict=True)]


def _confirm(timer: Timer, contenders: list[Settings]) -> Outcome | None:
    """The best of many timings flatters it. So the default, which is first, must lose afresh."""
    right = [each for each in _distinct(contenders) if timer.is_right(each)]
    winner, held, default_us = None, [math.inf] * TURNS, None
    for settings, times in zip(right, in_turns(timer, right), strict=True):
        if math.isinf(times[-1]):
            continue
        us = statistics.median(times)
        if settings == contenders[0]:
            default_us = us
        # The two ranges must not overlap, but for one outlier of each.
        if us < statistics.median(held) * (1 - NOISE) and times[-2] < held[1]:
            winner, held = settings, times
    return Outcome(winner, default_us, statistics.median(held)) if winner else None


def _one_change(space: Space, centre: Settings) -> Iterator[Settings]:
    return (centre | {name: value} for name in space for value in space[name])


def _two_steps(space: Space, centre: Settings) -> Iterator[Settings]:
    """Two settings move to a next value: a larger tile may gain only with more warps."""
    steps = {}
    for name, values in space.items():
        lower = sorted(value for value in values if value < centre[name])
        steps[name] = lower[-1:] + sorted(value for value in values if value > centre[name])[:1]
    for names in combinations(space, 2):
        for pair in product(*map(steps.__getitem__, names)):
            yield centre | dict(zip(names, pair, strict=True))


def _distinct(candidates: Iterable[Settings]) -> list[Settings]:
    return list({frozenset(each.items()): each for each in candidates}.values())
