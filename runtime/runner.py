"""Runs planned steps on the device. Only `Result.read` and `run_scored` wait for it."""

import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor

from bringup.kernels.sizes import PAGE
from bringup.runtime.cache import Capacity
from bringup.runtime.inputs import ON_DEVICE, Shape, decode, encode
from bringup.runtime.model import Model
from bringup.runtime.scheduler import Plan
from bringup.runtime.scores import note_scores


class Result(NamedTuple):
    values: Tensor  # on the host: the count of active expert slots, then the sampled tokens
    copied: torch.cuda.Event | None = None

    def read(self) -> tuple[int, list[int]]:
        if self.copied:
            self.copied.synchronize()
        active_slots, *tokens = self.values.tolist()
        return active_slots, tokens


class Runner:
    def __init__(self, model: Model, capacity: Capacity, max_length: int) -> None:
        self.model = model
        self._caches = model.allocate(capacity, model.device)
        # Padding rows have slot -1, so one more row at the end takes their writes.
        self._latest = torch.zeros(capacity.slots + 1, dtype=torch.int32, device=model.device)
        self._pages = self._latest.new_zeros(capacity.slots + 1, -(-max_length // PAGE))

    def run(self, plan: Plan, largest: Shape) -> Result:
        """`largest` holds the plan of every rank."""
        shape = Shape.of(plan)
        return Result(self.forward(self.encode(plan, shape).to(self.model.device), shape, largest))

    def run_scored(self, plan: Plan, largest: Shape) -> Result:
        """Outside any graph, so if one rank runs a step this way, all must."""
        shape = Shape.of(plan)
        states, values = self._step(self.encode(plan, shape).to(self.model.device), shape, largest)
        result = Result(values.cpu())
        note_scores(plan, states, result.read()[1], self.model.logits)
        return result

    def thinned(self) -> Self:
        """For compiling. It shares the caches, and has only a few layers."""
        thin = copy.copy(self)
        thin.model, layers = self.model.thinned()
        thin._caches = [self._caches[layer] for layer in layers]
        return thin

    def encode(self, plan: Plan, shape: Shape) -> Tensor:
        return torch.from_numpy(encode(plan, shape, self.model.architecture.vocab_size))

    def forward(self, buffer: Tensor, shape: Shape, largest: Shape) -> Tensor:
        return self._step(buffer, shape, largest)[1]

    def _step(self, buffer: Tensor, shape: Shape, largest: Shape) -> tuple[Tensor, Tensor]:
        """The final states, [rows, hidden], and a `Result`'s values."""
        inputs = decode(buffer, shape, self._pages, largest.rows)
        batch, model = inputs.batch, self.model
        inputs.note_pages()
        tokens = torch.where(inputs.tokens == ON_DEVICE, self._latest[batch.slots], inputs.tokens)
        states = model(tokens, self._caches, batch)
        last = states.index_select(0, inputs.sample_rows)
        sampled, active_slots = model.ops.overlap(
            lambda: model.ops.sample(model.logits(last), inputs.draws), model.active_slots
        )
        self._latest[inputs.sample_slots] = sampled
        return states, torch.cat((active_slots.int()[None], sampled))
