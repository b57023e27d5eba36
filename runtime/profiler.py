"""Profiles a few of a rank's steps: a trace, and each kernel's time beside its bytes."""

import re
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent
from torch.profiler import ProfilerActivity, profile

from bringup.errors import InputError
from bringup.kernels.sizes import JOURNAL
from bringup.runtime.model import Model
from bringup.runtime.request import Cost, Profile
from bringup.runtime.runner import Result
from bringup.runtime.scheduler import Plan
from bringup.runtime.traffic import LIBRARY_GEMMS, Step, bytes_read

STEPS = JOURNAL  # so that DeltaNet's state is written once
_LIBRARY_GEMM = re.compile("nvjet|gemm|gemv|cublas|cutlass", re.IGNORECASE)
_PROBE_BYTES = 2**29  # several times any cache
_GPU_PROBE_BYTES = 2**32  # a GPU reads less so fast that starting and ending count


class Span(NamedTuple):
    name: str
    start: float  # microseconds
    end: float


class Profiler:
    def __init__(self, model: Model, after_tokens: int) -> None:
        self._model, self._tokens_to_wait = model, after_tokens
        self._on_gpu = model.device.type == "cuda"
        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * self._on_gpu]
        self._profile, self._running = profile(activities=activities), False
        self._steps: list[tuple[list[int], Result]] = []

    def after_step(self, plan: Plan, result: Result) -> None:
        if self._running:
            self._steps.append(([work.start + 1 for work in plan.decodes], result))
            if len(self._steps) == STEPS:
                self._switch()
        elif not self._steps:
            self._tokens_to_wait -= len(plan.sampled)
            if self._tokens_to_wait <= 0:
                self._switch()

    def finish(self, trace: Path) -> Profile | None:
        """None if the rank's work ended before a step was profiled."""
        if self._running:
            self._switch()
        if not self._steps:
            return None
        self._profile.export_chrome_trace(str(trace))
        spans = spans_of(self._profile.events() or (), self._on_gpu)
        steps = [Step(contexts, result.read()[0]) for contexts, result in self._steps]
        read, calls = bytes_read(self._model, steps), Counter(span.name for span in spans)
        kernels = [
            Cost(name, calls[name], us, read[name]) for name, us in own_times(spans).most_common()
        ]
        elapsed = max(span.end for span in spans) - min(span.start for span in spans)
        whole = Cost("whole step", len(steps), elapsed, read.total())
        return Profile(whole, kernels, self._bytes_per_us())

    def _switch(self) -> None:
        self._wait()  # the host runs a step ahead of the device
        (self._profile.stop if self._running else self._profile.start)()
        self._running = not self._running

    def _bytes_per_us(self) -> float:
        size = _PROBE_BYTES
        if self._on_gpu:
            size = min(_GPU_PROBE_BYTES, torch.cuda.mem_get_info()[0] // 2)
        block, repeats = torch.ones(size // 4, device=self._model.device), 16
        block.sum()
        self._wait()
        began = time.perf_counter()
        for _ in range(repeats):
            block.sum()
        self._wait()
        return repeats * block.nbytes / (time.perf_counter() - began) / 1e6

    def _wait(self) -> None:
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()


def spans_of(events: Iterable[FunctionEvent], on_gpu: bool) -> list[Span]:
    """A GPU's kernels, without the ranges that NCCL marks around its own; or the outermost ops."""
    if on_gpu:
        kept = [e for e in events if e.device_type == DeviceType.CUDA and not e.is_user_annotation]
    else:
        kept = [event for event in events if not event.cpu_parent]
    if not kept:
        raise InputError("bench.profile saw no kernels: CUPTI cannot trace this GPU")
    return [
        Span(_short(event.name), event.time_range.start, event.time_range.end) for event in kept
    ]


def own_times(spans: Iterable[Span]) -> Counter[str]:
    """Each moment goes to the kernel that started first: a later one may only be waiting for it."""
    times: dict[str, float] = {}
    busy_until = -float("inf")
    for name, start, end in sorted(spans, key=lambda span: span.start):
        times[name] = times.get(name, 0) + max(end - max(start, busy_until), 0)
        busy_until = max(busy_until, end)
    return Counter(times)


def _short(name: str) -> str:
    """torch's kernels are named by templates of many hundred characters."""
    return LIBRARY_GEMMS if _LIBRARY_GEMM.search(name) else name.removeprefix("void ")[:120]
