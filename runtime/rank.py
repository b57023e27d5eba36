"""One rank of an engine: a model, its caches and the requests that live on it."""

import os
import time
from collections import deque
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from bringup.errors import InputError
from bringup.kernels.all_to_all import Sizes
from bringup.kernels.ops import REFERENCE, Ops
from bringup.kernels.sizes import PAGE
from bringup.kernels.stored_scales import STORED_SCALES
from bringup.kernels.table import Choice
from bringup.runtime import beacon
from bringup.runtime.cache import Capacity
from bringup.runtime.capacity import fit_capacity
from bringup.runtime.config import EngineConfig, Progress
from bringup.runtime.eplb.online import Rebalancer
from bringup.runtime.eplb.placement import Placement
from bringup.runtime.gpu_limits import unsupported_size, uses_triton
from bringup.runtime.inputs import Shape
from bringup.runtime.layers.builder import Builder
from bringup.runtime.model import Model
from bringup.runtime.parallel.exchange import Exchange
from bringup.runtime.parallel.group import Group
from bringup.runtime.profiler import Profiler
from bringup.runtime.request import ExpertActivity, Profile, RankInfo, Request, Round, Token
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
        nccl = device.type == "cuda" and not config.share_gpu  # it refuses two ranks on one GPU
        self._group = Group(index, config.ranks, rendezvous, nccl, one_node=config.nodes == 1)
        max_length = min(config.max_length, config.model.architecture.max_length)
        build = builder(config, index, device, max_length)
        on_gpu, began = device.type == "cuda", time.monotonic()
        self.model, self._exchange = Model(build, progress), build.exchange
        if on_gpu:
            torch.cuda.synchronize()
        weights_seconds = time.monotonic() - began
        # Ranks may share memory, so all load, and free what they can, before any measures it.
        torch.cuda.empty_cache()
        self._group.largest("finishing loading", 0)
        free = torch.cuda.mem_get_info()[0] if on_gpu else psutil.virtual_memory().available
        own = fit_capacity(config, free)
        smallest = self._group.largest("sizing the caches", -own.slots, -own.pages)
        capacity = Capacity(*(-n for n in smallest))

        self._scheduler = Scheduler(capacity, config.max_step_tokens)
        on_triton = self.model.ops.name == "triton"
        if on_triton:
            from bringup.runtime.graphs import GraphRunner

            meet = partial(self._group.largest, "finishing compiling", 0)
            self._runner: Runner = GraphRunner(
                self.model, capacity, max_length, config.max_step_tokens, meet
            )
        else:
            self._runner = Runner(self.model, capacity, max_length)
        moes = self.model.moes
        self._rebalancer = Rebalancer(moes, config, self._group) if build.counts_load else None
        self._lead = int(on_triton)  # steps that the host may be ahead of the device
        self._in_flight: deque[_InFlight] = deque()
        self._activity = ExpertActivity(0, 0)
        self._profiler: Profiler | None = None
        self.idle = True
        self.info = RankInfo(
            device=torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
            kernels=self.model.ops.name,
            exchange=self._exchange.name if config.ranks > 1 else "none",
            activations=self.model.rounds_to or config.dtype,
            kv_dtype=config.dtype,
            launch_table=_tables(config.launch_table).report() if on_triton else "defaults",
            max_length=min(max_length, capacity.pages * PAGE),
            cache_tokens=capacity.pages * PAGE,
            weights_seconds=weights_seconds,
        )

    def add(self, request: Request) -> None:
        self._scheduler.add(request)

    def abort(self, request_id: int) -> None:
        self._scheduler.remove(request_id)

    @torch.inference_mode()
    def step(self) -> list[Token]:
        """Starts a step, and returns the tokens that are due. Every rank must keep calling it."""
        plan = self._scheduler.plan()
        rebalancing = bool(self._rebalancer and self._rebalancer.is_busy())
        own = *Shape.of(plan), plan.rows, len(self._in_flight), rebalancing, plan.is_scored
        *sizes, working, waiting, any_rebalancing, scored = self._group.largest(
            "planning a step", *own
        )
        self.idle = not (working or waiting)
        if working:
            if self._rebalancer:
                self._rebalancer.before_step(bool(any_rebalancing))
            largest = Shape(*sizes)
            result = (self._runner.run_scored if scored else self._runner.run)(plan, largest)
            self._in_flight.append(_InFlight(plan.sampled, result, not largest.spans))
            if self._profiler:
                self._profiler.after_step(plan, result)
        if len(self._in_flight) <= (self._lead if working else 0):
            return []
        return self._settle(self._in_flight.popleft())

    def activity(self) -> ExpertActivity:
        return self._activity

    def start_profile(self, after_tokens: int) -> None:
        if self._exchange.rank == 0:
            self._profiler = Profiler(self.model, after_tokens)

    def finish_profile(self, trace: Path) -> Profile | None:
        beacon.enter("writing the profile")
        profiler, self._profiler = self._profiler, None
        return profiler.finish(trace) if profiler else None

    def take_rounds(self) -> list[Round]:
        """Those of online rebalancing that have ended since the last call."""
        if not self._rebalancer:
            return []
        rounds, self._rebalancer.rounds = self._rebalancer.rounds, []
        return rounds

    def close(self) -> None:
        if self._rebalancer:
            self._rebalancer.close()
        self._group.close()

    def _settle(self, step: _InFlight) -> list[Token]:
        beacon.enter("reading a step's tokens")
        active_slots, token_ids = step.result.read()
        self._exchange.check()
        if step.decode_only:
            steps, active = self._activity
            self._activity = ExpertActivity(steps + len(self.model.moes), active + active_slots)
        return self._scheduler.settle(step.sampled, token_ids[: len(step.sampled)])


def _claim_device(config: EngineConfig, index: int) -> torch.device:
    if config.device == "cuda":
        if config.share_gpu:
            os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        device = torch.device("cuda", 0 if config.share_gpu else index % config.ranks_per_node)
        torch.cuda.set_device(device)
        return device
    torch.set_num_threads(max(1, torch.get_num_threads() // config.ranks_per_node))
    return torch.device("cpu")


def builder(config: EngineConfig, index: int, device: torch.device, max_length: int) -> Builder:
    model = config.model.architecture
    placement = config.placement or Placement.in_order(
        len(model.moe_layers), model.moe.experts, config.ranks
    )
    ops = _choose_ops(config)
    return Builder(
        model,
        open_weights(config.model, device),
        ops,
        _choose_exchange(config, placement, index, ops),
        device,
        getattr(torch, config.dtype),
        max_length,
        counts_load=config.ranks > 1 and config.layer_updates_per_iter > 0,
    )


def _choose_exchange(config: EngineConfig, placement: Placement, index: int, ops: Ops) -> Exchange:
    if config.ranks > 1 and ops.name == "triton" and config.exchange == "auto":
        from bringup.runtime.parallel.one_sided import OneSided, are_linked, connect

        if config.nodes == 1 and (config.share_gpu or are_linked(config.ranks)):
            model = config.model.architecture
            counts = config.max_step_tokens, config.ranks, placement.slots_per_rank
            sizes = Sizes(*counts, model.moe.top_k, model.hidden_size)
            # It gives up before the watchdog does, since it alone knows which GPU is missing.
            return OneSided(placement, index, connect(sizes, config.stall_seconds / 2))
    return Exchange(placement, index)


def _choose_ops(config: EngineConfig) -> Ops:
    if not uses_triton(config):
        return STORED_SCALES if config.activations == "stored" else REFERENCE
    if cause := unsupported_size(config):
        raise InputError(cause)
    from bringup.kernels.gpu_ops import gpu_ops  # Triton is not installed everywhere

    return gpu_ops(_tables(config.launch_table).table)


@cache
def _tables(wanted: str) -> Choice:
    """One for the process, which notes the settings that the ops take from it."""
    from bringup.kernels.launch import TRITON

    return Choice(wanted, torch.cuda.get_device_name(), TRITON)
