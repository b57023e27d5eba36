"""The one way that a Triton kernel is started."""

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# A larger grid gains nothing from starting early, and could keep other streams' kernels, which
# peers may be waiting for, from the SMs.
MOST_EARLY_PROGRAMS = 8192
TRITON: str = triton.__version__
_compiling = False


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Every kernel takes a constant `PDL`, and begins with `await_inputs(PDL)`."""
    if all(grid):
        able = _can_launch_early()
        early = able and math.prod(grid) <= MOST_EARLY_PROGRAMS
        kernel.run(*args, grid=grid, warmup=_compiling, PDL=able, launch_pdl=early, **constants)


def adopt(kernel: Any) -> None:
    """Makes `compile_only` hold for a kernel that another project's code launches."""
    run = kernel.run
    kernel.run = lambda *args, warmup, **named: run(*args, warmup=warmup or _compiling, **named)


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Programmatic dependent launch: a kernel starts while the last one ends, and waits here."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@contextmanager
def compile_only(ignore_errors: bool = False) -> Iterator[None]:
    """Within this, launches compile their kernels on all cores, and leave outputs unwritten."""
    global _compiling
    with (
        ThreadPoolExecutor(os.cpu_count()) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=ignore_errors),
    ):
        _compiling = True
        try:
            yield
        finally:
            _compiling = False


@cache
def _can_launch_early() -> bool:
    if triton.knobs.runtime.interpret:
        return False
    return triton.runtime.driver.active.get_current_target().arch >= 90
