"""The search for one op's launch settings at one token count."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor
from triton.errors import TritonError

from bringup.kernels.launch import compile_only
from bringup.kernels.table import Settings, Table
from bringup.kernels.timing import microseconds

Space = Mapping[str, Sequence[int]]
NOISE = 0.01  # a smaller gain is not believed
TOLERANCE = 0.03  # of a winner's output, relative to the reference's


@dataclass(frozen=True)
class Problem:
    key: str
    tokens: int
    space: Space
    default: Settings
    calls: Sequence[Callable[[Table], Tensor]]  # the op, on inputs that together outgrow L2
    check: Callable[[Table], tuple[Tensor, Tensor]]  # the op's output, and its reference's

    def table(self, settings: Settings) -> Table:
        return Table({self.key: {self.tokens: settings}})


class Outcome(NamedTuple):
    settings: Settings
    default_us: float
    tuned_us: float


def search(problem: Problem, hint: Settings | None) -> Outcome:
    """`hint` is what won at a similar token count."""
    starts = [problem.default, *filter(None, [hint])]
    ranked = climb(problem.space, starts, partial(_time_all, problem))
    winner = next((settings for settings in ranked if _is_right(problem, settings)), None)
    if winner is None:
        raise RuntimeError(f"{problem.key} differs from its reference at {problem.tokens} tokens")
    # The best of many timings flatters it, so both are timed afresh, in turns.
    pairs = [(_time(problem, problem.default), _time(problem, winner)) for _ in range(3)]
    default_us, tuned_us = (sorted(times)[1] for times in zip(*pairs, strict=True))
    if tuned_us > default_us * (1 - NOISE) and _is_right(problem, problem.default):
        return Outcome(problem.default, default_us, default_us)
    return Outcome(winner, default_us, tuned_us)


def climb(
    space: Space, starts: Sequence[Settings], time_all: Callable[[list[Settings]], list[float]]
) -> list[Settings]:
    """Tries every change of one setting to the best so far, until none gains. Fastest first."""
    times: dict[tuple[int, ...], float] = {}

    def fastest(candidates: Sequence[Settings]) -> Settings:
        points = [tuple(candidate[name] for name in space) for candidate in candidates]
        new = [point for point in dict.fromkeys(points) if point not in times]
        times.update(zip(new, time_all([named(point) for point in new]), strict=True))
        return named(min(points, key=times.__getitem__))

    def named(point: tuple[int, ...]) -> Settings:
        return dict(zip(space, point, strict=True))

    best, before = fastest(starts), math.inf
    while True:
        best = fastest([best, *(best | {name: v} for name in space for v in space[name])])
        if (now := min(times.values())) >= before * (1 - NOISE):
            return [named(p) for p in sorted(times, key=times.__getitem__) if times[p] < math.inf]
        before = now


def _time_all(problem: Problem, candidates: list[Settings]) -> list[float]:
    with compile_only(ignore_errors=True):
        for settings in candidates:
            problem.calls[0](problem.table(settings))
    return [_time(problem, settings) for settings in candidates]


def _time(problem: Problem, settings: Settings) -> float:
    try:
        return microseconds([partial(call, problem.table(settings)) for call in problem.calls])
    except TritonError:  # it needs more shared memory than there is, or does not compile
        return math.inf


def _is_right(problem: Problem, settings: Settings) -> bool:
    actual, expected = (x.float() for x in problem.check(problem.table(settings)))
    return bool((actual - expected).norm() <= TOLERANCE * expected.norm())
