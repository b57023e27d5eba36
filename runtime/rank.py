"""One rank of an engine: a model, its caches and the requests that live on it."""

from collections import deque
from pathlib import Path
from typing import NamedTuple

import torch

from bringup.kernels.batch import PAGE
from bringup.kernels.ops import REFERENCE, Ops
from bringup.kernels.stored_scales import STORED_SCALES
from bringup.kernels.table import Table
from bringup.runtime.cache import Capacity
from bringup.runtime.capacity import fit_capacity
from bringup.runtime.config import EngineConfig, Progress
from bringup.runtime.eplb.placement import Placement
from bringup.runtime.inputs import Shape
from bringup.runtime.layers.builder import Builder
from bringup.runtime.model import Model
from bringup.runtime.parallel.exchange import Exchange
from bringup.runtime.parallel.group import Group
from bringup.runtime.request import ExpertActivity, RankInfo, Request, Token
from bringup.runtime.runner import Result, Runner
from bringup.runtime.scheduler import Scheduler, Sequence
from bringup.runtime.weights import open_weights


class _InFlight(NamedTuple):
    sampled: list[Sequence]
    result: Result
    decode_only: bool


class Rank:
    def __init__(
        self, config: EngineConfig, index: int, rendezvous: Path, progress: Progress
    ) -> None:
        device = _claim_device(config, index)
        self._group = Group(index, config.ranks, rendezvous, device)
        max_length = min(config.max_length, config.model.architecture.max_length)
        self.model = Model(_builder(config, index, device, max_length), progress)
        self._group.largest(0)  # CPU ranks share memory, so all load before any measures it
        own = fit_capacity(self.model, config, max_length)
        capacity = Capacity(*(-n for n in self._group.largest(-own.slots, -own.pages)))

        self._scheduler = Scheduler(capacity, config.max_step_tokens)
        on_triton = self.model.ops.name == "triton"
        if on_triton:
            from bringup.runtime.graphs import GraphRunner

            self._runner: Runner = GraphRunner(
                self.model, capacity, max_length, config.max_step_tokens
            )
        else:
            self._runner = Runner(self.model, capacity, max_length)
        self._lead = int(on_triton)  # steps that the host may be ahead of the device
        self._in_flight: deque[_InFlight] = deque()
        self._activity = ExpertActivity(0, 0)
        self.idle = True
        self.info = RankInfo(
            device=torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
            kernels=self.model.ops.name,
            activations=self.model.rounds_to or config.dtype,
            kv_dtype=config.dtype,
            launch_table=str(
                config.launch_table if on_triton and config.launch_table else "defaults"
            ),
            max_length=min(max_length, capacity.pages * PAGE),
            cache_tokens=capacity.pages * PAGE,
        )

    def add(self, request: Request) -> None:
        self._scheduler.add(request)

    def abort(self, request_id: int) -> None:
        self._scheduler.remove(request_id)

    @torch.inference_mode()
    def step(self) -> list[Token]:
        """Starts a step, and returns the tokens that are due. Every rank must keep calling it."""
        plan = self._scheduler.plan()
        *sizes, working, waiting = self._group.largest(
            *Shape.of(plan), plan.rows, len(self._in_flight)
        )
        self.idle = not (working or waiting)
        if working:
            largest = Shape(*sizes)
            result = self._runner.run(plan, largest)
            self._in_flight.append(_InFlight(plan.sampled, result, not largest.spans))
        if len(self._in_flight) <= (self._lead if working else 0):
            return []
        return self._settle(self._in_flight.popleft())

    def activity(self) -> ExpertActivity:
        return self._activity

    def close(self) -> None:
        self._group.close()

    def _settle(self, step: _InFlight) -> list[Token]:
        active_slots, token_ids = step.result.read()
        if step.decode_only:
            steps, active = self._activity
            self._activity = ExpertActivity(steps + len(self.model.blocks), active + active_slots)
        return self._scheduler.settle(step.sampled, token_ids[: len(step.sampled)])


def _claim_device(config: EngineConfig, index: int) -> torch.device:
    if config.device == "cuda":
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    torch.set_num_threads(max(1, torch.get_num_threads() // config.ranks))
    return torch.device("cpu")


def _builder(config: EngineConfig, index: int, device: torch.device, max_length: int) -> Builder:
    model = config.model.architecture
    placement = config.placement or Placement.in_order(
        model.layers, model.moe.experts, config.ranks
    )
    return Builder(
        model,
        open_weights(config.model, device),
        _choose_ops(config),
        Exchange(placement, index),
        device,
        getattr(torch, config.dtype),
        max_length,
    )


def _choose_ops(config: EngineConfig) -> Ops:
    if config.activations == "stored":
        return STORED_SCALES
    if config.device == "cpu" or config.dtype == "float32":
        return REFERENCE
    from bringup.kernels.gpu_ops import gpu_ops  # Triton is not installed everywhere

    return gpu_ops(Table.load(config.launch_table) if config.launch_table else Table())
