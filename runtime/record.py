"""Measures expert load and activation ranges, holding one layer of the model at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bringup.errors import InputError
from bringup.kernels.formats import Matrix
from bringup.kernels.linear import Packed, Rows
from bringup.kernels.ops import REFERENCE, references_with
from bringup.kernels.sizes import PAGE
from bringup.runtime.architecture import Weight
from bringup.runtime.cache import Capacity
from bringup.runtime.config import ModelSource, Progress
from bringup.runtime.eplb.placement import Placement
from bringup.runtime.inputs import Inputs, Shape, decode, encode
from bringup.runtime.layers.block import Block
from bringup.runtime.layers.builder import Builder
from bringup.runtime.model import Embedding
from bringup.runtime.parallel.exchange import Exchange
from bringup.runtime.request import Request, Sampling
from bringup.runtime.scheduler import Scheduler
from bringup.runtime.weights import Weights, open_weights

_SEQUENCES = 64  # in one step
_STEP_TOKENS = {"cpu": 4096, "cuda": 32768}


@dataclass(frozen=True)
class Recording:
    halves: np.ndarray  # [2, layers, experts] tokens routed to each, of even and of odd prompts
    ranges: dict[str, float]  # by weight name, the largest absolute input; none if never routed

    @property
    def load(self) -> np.ndarray:
        """[layers, experts]"""
        return self.halves.sum(0)


@torch.inference_mode()
def record(
    model: ModelSource, prompts: list[list[int]], device: str, progress: Progress
) -> Recording:
    sizes, longest = model.architecture, max(map(len, prompts))
    if longest > sizes.max_length:
        raise InputError(f"a prompt has {longest} tokens; the model takes {sizes.max_length}")
    on = torch.device(device)
    observer = _Observer(open_weights(model, on))
    build = Builder(
        sizes,
        observer,
        observer.ops,
        Exchange(Placement.in_order(sizes.layers, sizes.moe.experts, ranks=1)),
        on,
        torch.bfloat16,
        longest,
    )
    capacity = Capacity(_SEQUENCES, (_STEP_TOKENS[on.type] + 2 * longest) // PAGE + 2 * _SEQUENCES)
    steps, row_halves = zip(*_prefill_steps(prompts, capacity, build), strict=True)
    embedding = Embedding(build)
    streams = [embedding(step.tokens) for step in steps]
    halves = np.zeros((2, sizes.layers, sizes.moe.experts), np.int64)
    for layer in range(sizes.layers):
        block = Block(layer, build)
        cache = block.mixer.allocate(capacity, on)
        for index, step in enumerate(steps):
            streams[index] = block(streams[index], cache, step.batch)
            served = block.moe.served.cpu().numpy()  # [rows, top_k]
            np.add.at(halves[:, layer], (row_halves[index][:, None], served), 1)
        del block, cache
        progress(layer + 1, sizes.layers)
    return Recording(halves, observer.ranges())


def _prefill_steps(
    prompts: list[list[int]], capacity: Capacity, build: Builder
) -> Iterator[tuple[Inputs, np.ndarray]]:
    """The steps in which an engine would read the prompts, each with its own page table.

    With each come its [rows] halves: 0 in an even prompt, 1 in an odd one.
    """
    scheduler = Scheduler(capacity, _STEP_TOKENS[build.device.type])
    for index, prompt in enumerate(prompts):
        scheduler.add(Request(index, prompt, Sampling(max_tokens=1)))
    pages = torch.zeros(capacity.slots, -(-build.max_length // PAGE), dtype=torch.int32)
    while (plan := scheduler.plan()).rows:
        shape = Shape.of(plan)
        buffer = torch.from_numpy(encode(plan, shape, build.architecture.vocab_size))
        pages = pages.to(build.device, copy=True)
        inputs = decode(buffer.to(build.device), shape, pages, shape.rows)
        inputs.note_pages()
        halves = [work.sequence.request.id % 2 for work in plan.prefills]
        yield inputs, np.repeat(halves, [work.rows for work in plan.prefills])


class _Observer:
    """Weights and reference ops that note the largest input of each matrix, by its name."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._names: dict[int, list[str]] = {}  # by the id of a matrix, or of several packed as one
        self._largest: dict[str, Tensor] = {}
        self.ops = references_with(self._pack, self._linear)

    def tensor(self, weight: Weight) -> Tensor:
        return self._weights.tensor(weight)

    def matrix(self, weight: Weight) -> Matrix:
        matrix = self._weights.matrix(weight)
        self._names[id(matrix)] = [weight.name]
        return matrix

    def ranges(self) -> dict[str, float]:
        return dict(
            zip(self._largest, torch.stack([*self._largest.values()]).tolist(), strict=True)
        )

    def _pack(self, parts: Sequence[Matrix], dtype: torch.dtype) -> Packed:
        packed = REFERENCE.pack(parts, dtype)
        names = [name for part in parts for name in self._names[id(part)]]
        self._names[id(packed.values)] = names
        return packed

    def _linear(self, x: Rows, weight: Packed) -> Tensor:
        largest = x.values.abs().amax()
        for name in self._names[id(weight.values)]:
            self._largest[name] = largest.maximum(self._largest.get(name, largest))
        return REFERENCE.linear(x, weight)
