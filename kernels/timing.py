"""Timing on a GPU, without the host's launch costs."""

import statistics
from collections.abc import Callable, Sequence
from functools import cache

import torch

Call = Callable[[], object]


def microseconds(calls: Sequence[Call], replays: int = 7) -> float:
    """The median time of one call, when all are replayed from a CUDA graph.

    Together they should read several times the L2 cache, as a model's layers do.
    """
    calls[0]()  # loads the kernels, which a capture cannot do
    graph, (stream, _, pool) = torch.cuda.CUDAGraph(), _recorder()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin(pool)  # `torch.cuda.graph` would empty the allocator's cache each time
        for call in calls:
            call()
        graph.capture_end()
    marks = []
    for _ in range(replays + 1):
        graph.replay()
        marks.append(torch.cuda.Event(enable_timing=True))
        marks[-1].record()
    marks[-1].synchronize()
    times = map(torch.cuda.Event.elapsed_time, marks[:-1], marks[1:])
    return statistics.median(times) * 1000 / len(calls)


@cache
def _recorder() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph, "torch.cuda._POOL_HANDLE"]:
    """A stream to capture on, and a memory pool with the graph that keeps it alive."""
    stream, keeper = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(keeper, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, keeper, keeper.pool()
