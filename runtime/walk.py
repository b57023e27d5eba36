"""Takes known tokens through a model one layer at a time, in the steps that an engine would."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bringup.errors import InputError
from bringup.kernels.batch import Batch
from bringup.kernels.sizes import PAGE
from bringup.runtime.cache import Capacity
from bringup.runtime.inputs import Shape, decode, encode
from bringup.runtime.layers.block import Block
from bringup.runtime.layers.builder import Builder
from bringup.runtime.request import Request, Sampling
from bringup.runtime.scheduler import Scheduler

_SEQUENCES = 64  # in one step
_STEP_TOKENS = {"cpu": 4096, "cuda": 32768}


class Step(NamedTuple):
    tokens: Tensor  # [rows]
    batch: Batch  # with a page table of its own
    prompts: np.ndarray  # [rows] which prompt each row is of
    places: np.ndarray  # [rows] its index among the tokens of all prompts, end to end


class Walk:
    """Up to `decoded` tokens at the end of each prompt are fed one by one, as if generated."""

    def __init__(self, build: Builder, prompts: list[list[int]], decoded: int = 0) -> None:
        longest, limit = max(map(len, prompts)), build.architecture.max_length
        if longest > limit:
            raise InputError(f"a prompt has {longest} tokens; the model takes {limit}")
        self._build, self._step_tokens = build, _STEP_TOKENS[build.device.type]
        pages = (self._step_tokens + 2 * longest) // PAGE + 2 * _SEQUENCES
        self._capacity = Capacity(_SEQUENCES, pages)
        self.steps = list(self._plan(prompts, decoded))

    def cache(self, block: Block) -> Sequence[Tensor]:
        """For one pass of the block over all steps, in order."""
        return block.mixer.allocate(self._capacity, self._build.device)

    def _plan(self, prompts: list[list[int]], decoded: int) -> Iterator[Step]:
        build, scheduler = self._build, Scheduler(self._capacity, self._step_tokens)
        for index, prompt in enumerate(prompts):
            read = max(len(prompt) - decoded, 1)
            scheduler.add(Request(index, prompt[:read], Sampling(len(prompt) - read + 1)))
        ids, starts = np.concatenate(prompts), np.cumsum([0, *map(len, prompts)])
        pages = torch.zeros(_SEQUENCES, -(-build.max_length // PAGE), dtype=torch.int32)
        while (plan := scheduler.plan()).rows:
            shape, works = Shape.of(plan), plan.decodes + plan.prefills
            buffer = torch.from_numpy(encode(plan, shape, build.architecture.vocab_size))
            pages = pages.to(build.device, copy=True)
            inputs = decode(buffer.to(build.device), shape, pages, shape.rows)
            inputs.note_pages()
            owners = np.repeat([w.sequence.request.id for w in works], [w.rows for w in works])
            places = starts[owners] + inputs.batch.positions.cpu().numpy()
            yield Step(torch.from_numpy(ids[places]).to(build.device), inputs.batch, owners, places)
            scheduler.settle(plan.sampled, [0] * len(plan.sampled))  # `ids` has the real ones
