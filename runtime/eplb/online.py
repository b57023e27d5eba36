"""Rebalancing while serving. A thread counts, plans and reads weights; steps never wait for it.

It works on a few layers at a time. Every rank sums the same counts and makes the same plan, and
all switch in the first step that finds all of them ready.
"""

import copy
import itertools
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bringup.runtime.config import EngineConfig
from bringup.runtime.eplb.planner import balance, replan
from bringup.runtime.layers.moe import Change, Moe
from bringup.runtime.parallel.group import Group
from bringup.runtime.request import Round
from bringup.runtime.watchdog import LOOKS


class _Update(NamedTuple):
    layers: range
    changes: dict[int, Change]
    wanted: np.ndarray  # [layers, slots]
    balances: list[float]  # of the tokens since these layers' last turn, where there were any


class Rebalancer:
    def __init__(self, moes: Sequence[Moe], config: EngineConfig, group: Group) -> None:
        self.rounds: list[Round] = []  # for the caller to take
        self._moes, self._config, self._sum = moes, config, group.background_sum()
        self._live = copy.deepcopy(moes[0].exchange.placement)
        self._history = np.zeros((len(moes), config.model.architecture.moe.experts))
        layers, count = range(len(moes)), config.layer_updates_per_iter
        self._turns = itertools.cycle(layers[first : first + count] for first in layers[::count])
        self._balances: list[float] = []
        self._steps = self._moved = 0

        device = moes[0].build.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # Each thread has a current device and stream of its own.
        setup = (torch.cuda.set_stream, (self._stream,)) if self._stream else ()
        self._thread = ThreadPoolExecutor(1, "rebalancer", *setup)
        self._work: Future[_Update] | None = None
        self._looked, self._waited, self._doing = 0.0, 0.0, ""

    def is_busy(self) -> bool:
        if self._work is None:
            return False
        if self._work.done():
            self._work.result()  # raises on the rank that failed, and not on those that wait for it
            return False
        now, limit = time.monotonic(), self._config.stall_seconds
        self._waited += min(now - self._looked, limit / LOOKS)  # the job may have been suspended
        self._looked = now
        if self._waited > limit:
            raise TimeoutError(f"rebalancing has been {self._doing} for over {limit:g} s")
        return True

    def before_step(self, any_rank_busy: bool) -> None:
        self._steps += 1
        if any_rank_busy:
            return
        if self._work:
            self._switch(self._work.result())
        layers = next(self._turns)
        loads = [load for layer in layers if (load := self._moes[layer].router.load) is not None]
        counts = torch.stack(loads).to("cpu", non_blocking=True)
        for load in loads:
            load.zero_()
        copied = torch.cuda.current_stream().record_event() if self._stream else None
        self._looked, self._waited = time.monotonic(), 0.0
        self._work = self._thread.submit(self._prepare, layers, counts, copied)

    def close(self) -> None:
        self._thread.shutdown()

    @torch.inference_mode()
    def _prepare(self, layers: range, counts: Tensor, copied: torch.cuda.Event | None) -> _Update:
        self._doing = f"summing the load of layer {layers[0]}"
        if copied:  # so the last switch is over too, and its weights' memory may be used again
            copied.synchronize()
        fresh, live = self._sum(counts).numpy(), self._live.of_layers(list(layers))
        self._doing = f"planning layer {layers[0]}"
        wanted = replan(self._recent_load(layers, fresh), live).experts
        changes = {}
        for layer, old, new in zip(layers, live.experts, wanted, strict=True):
            if (old != new).any():
                self._doing = f"reading experts for layer {layer}"
                changes[layer] = self._moes[layer].prepare(old, new)
        if self._stream:
            self._stream.synchronize()
        return _Update(layers, changes, wanted, balance(fresh, live)[fresh.any(1)].tolist())

    def _recent_load(self, layers: range, fresh: np.ndarray) -> np.ndarray:
        """Zeros, which move nothing, until there are enough tokens to tell load from noise."""
        window = self._config.window_tokens * self._config.model.architecture.moe.top_k
        recent = self._history[layers] * np.exp(-fresh.sum(1, keepdims=True) / window) + fresh
        self._history[layers] = recent
        return recent * (recent.sum(1, keepdims=True) >= window / 2)

    def _switch(self, update: _Update) -> None:
        for layer, change in update.changes.items():
            self._moes[layer].apply(change)
        self._moved += int((self._live.experts[update.layers] != update.wanted).sum())
        self._live.experts[update.layers] = update.wanted
        self._balances += update.balances
        if update.layers.stop == len(self._moes) and self._balances:
            self.rounds.append(Round(self._steps, float(np.mean(self._balances)), self._moved))
            self._balances, self._moved = [], 0
