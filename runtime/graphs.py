"""The runner for Triton ops: small steps replay CUDA graphs, and results come back in time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bringup.kernels.batch import CHUNK
from bringup.kernels.launch import compile_only
from bringup.kernels.table import TOKEN_COUNTS
from bringup.runtime.cache import Capacity
from bringup.runtime.inputs import Shape
from bringup.runtime.model import Model
from bringup.runtime.runner import Result, Runner
from bringup.runtime.scheduler import Plan

# Past the last of these, a step lasts long enough to hide its launches.
_MIXED_ROWS = (32, 64, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048)
_MIXED_PROMPTS = 8  # room for a prompt costs time even when it is left empty
# Rows and prompts, for a burst of short ones.
_BURSTS = ((128, 32), (256, 32), (512, 32), (256, 128), (512, 128), (1024, 128), (2048, 128))
_NOTHING = Plan([], [])


class _Graph(NamedTuple):
    shape: Shape
    graph: torch.cuda.CUDAGraph
    buffer: Tensor
    result: Tensor


class GraphRunner(Runner):
    def __init__(
        self,
        model: Model,
        capacity: Capacity,
        max_length: int,
        max_step_tokens: int,
        meet: Callable[[], object],
    ) -> None:
        super().__init__(model, capacity, max_length)
        slots = capacity.slots
        decode_rows = {1, 2, 4, 8, 24, *range(16, 128, 16), *range(128, slots, 32), slots}
        shapes = [Shape(n, n, 0, 0, n) for n in sorted(decode_rows) if n <= slots]
        shapes += [_mixed(n, slots) for n in _MIXED_ROWS if n <= max_step_tokens]
        shapes += [
            _mixed(rows, slots, min(prompts, slots))
            for rows, prompts in _BURSTS
            if rows <= max_step_tokens and slots > _MIXED_PROMPTS
        ]
        eager = [_mixed(min(n, max_step_tokens), slots) for n in (*TOKEN_COUNTS, max_step_tokens)]
        # Grids on the two sides of the cap on early launches are compiled apart.
        between = [_mixed(n + 1, slots) for n in TOKEN_COUNTS if n < max_step_tokens]
        crowded = _mixed(max_step_tokens, slots, slots)
        thin = self.thinned()
        with compile_only():  # largest first, as below
            for shape in sorted({*shapes, *eager, *between, crowded}, reverse=True):
                thin.forward(self._padding(shape), shape, shape)
        torch.cuda.empty_cache()
        meet()  # the first to finish would use up its patience with the others' GPUs
        self.forward(self._padding(eager[-1]), eager[-1], eager[-1])
        # Largest first, so that the smaller graphs reuse its memory.
        pool = torch.cuda.graph_pool_handle()
        graphs = {shape: self._capture(shape, pool) for shape in sorted(set(shapes), reverse=True)}
        self._graphs = [graphs[shape] for shape in shapes]  # the cheapest come first

    def run(self, plan: Plan, largest: Shape) -> Result:
        graph = next((graph for graph in self._graphs if graph.shape.holds(largest)), None)
        if graph:
            graph.buffer.copy_(self.encode(plan, graph.shape).pin_memory(), non_blocking=True)
            graph.graph.replay()
            result = graph.result
        else:
            shape = Shape.of(plan)
            buffer = self.encode(plan, shape).pin_memory().cuda(non_blocking=True)
            result = self.forward(buffer, shape, largest)
        return Result(
            result.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()
        )

    def _padding(self, shape: Shape) -> Tensor:
        return self.encode(_NOTHING, shape).cuda()

    def _capture(self, shape: Shape, pool: torch.cuda._POOL_HANDLE) -> _Graph:
        buffer, graph = self._padding(shape), torch.cuda.CUDAGraph()
        self.forward(buffer, shape, shape)  # loads the kernels, which a capture cannot do
        with torch.cuda.graph(graph, pool):
            result = self.forward(buffer, shape, shape)
        return _Graph(shape, graph, buffer, result)


def _mixed(rows: int, slots: int, prompts: int = _MIXED_PROMPTS) -> Shape:
    sequences = min(rows, slots)
    return Shape(rows, sequences, prompts, rows // CHUNK + prompts, sequences)
