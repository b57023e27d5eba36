"""Times an op's candidate settings on the GPU, for the search."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bringup.kernels.footprint import Tile
from bringup.kernels.launch import compile_only
from bringup.kernels.search import Case, Unusable
from bringup.kernels.table import Settings, Space, Table
from bringup.kernels.timing import microseconds

TOLERANCE = 0.03  # of a winner's output, relative to the reference's


@dataclass(frozen=True)
class Problem:
    key: str
    tokens: int
    space: Space
    default: Settings
    calls: Sequence[Callable[[Table], object]]  # the op, on inputs that together outgrow L2
    check: Callable[[Table], tuple[Tensor, Tensor]]  # the op's output, and its reference's
    tiles: Callable[[Settings], Iterable[Tile]] = lambda settings: ()

    @property
    def case(self) -> Case:
        return Case(self.key, self.tokens, self.space, self.default)

    def table(self, settings: Settings) -> Table:
        return Table({self.key: {self.tokens: settings}})


@dataclass(frozen=True)
class GpuTimer:
    """After any error but `Unusable`, the process's CUDA context is not to be trusted."""

    problem: Problem
    shared_bytes: int  # the most that a program can have

    def prepare(self, candidates: list[Settings]) -> list[Settings]:
        problem = self.problem
        fitting = [
            each
            for each in candidates
            if each == problem.default
            or all(t.fits(self.shared_bytes) for t in problem.tiles(each))
        ]
        with compile_only(ignore_errors=True):
            for settings in fitting:
                with suppress(Exception):  # `time` meets it again, and tells whose it is
                    problem.calls[0](problem.table(settings))
        return fitting

    def time(self, settings: Settings, replays: int) -> float:
        calls = [partial(call, self.problem.table(settings)) for call in self.problem.calls]
        try:
            calls[0]()
        except Exception as error:  # the compiler's passes raise many kinds
            torch.cuda.synchronize()  # raises if it was a fault
            raise Unusable(f"{type(error).__name__}: {error}") from None
        return microseconds(calls, replays)

    def is_right(self, settings: Settings) -> bool:
        actual, expected = (x.float() for x in self.problem.check(self.problem.table(settings)))
        return bool((actual - expected).norm() <= TOLERANCE * expected.norm())
