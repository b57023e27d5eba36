"""Runs requests on a real rank, and keeps the logits of every position."""

import pickle
from collections import Counter, defaultdict
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.multiprocessing as mp

from bringup.runtime.eplb import online
from bringup.runtime.eplb.planner import plan
from bringup.runtime.layers.moe import Moe
from bringup.runtime.model import Model
from bringup.runtime.rank import Rank
from bringup.runtime.request import Request, Sampling
from bringup.runtime.scheduler import Scheduler


class Trace(NamedTuple):
    tokens: list[int]  # the prompt, and what was generated
    logits: torch.Tensor  # [tokens - 1, vocabulary]
    prefills: int  # more than one if it was preempted


class Part(NamedTuple):
    """What a request did in a step."""

    request: int
    slot: int
    start: int
    rows: int
    decodes: bool

    @classmethod
    def of(cls, work):
        sequence, start, rows, _ = work
        return cls(sequence.request.id, sequence.slot, start, rows, start >= sequence.prompt_end)


def random_prompts(lengths, vocab_size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocab_size, (n,), generator=generator).tolist() for n in lengths]


@contextmanager
def restless():
    """Online EPLB shuffles its layers before every step. Yields a list of the changes made."""
    rng, apply, changes = np.random.default_rng(0), Moe.apply, []

    def shuffle(load, live):
        return plan(rng.zipf(1.5, load.shape), live.experts.shape[1], live.ranks)

    def watched_apply(self, change):
        changes.append(change.slots)
        apply(self, change)

    with (
        patch.object(online, "replan", shuffle),
        patch.object(online.Rebalancer, "is_busy", lambda self: False),  # so steps wait for it
        patch.object(Moe, "apply", watched_apply),
    ):
        yield changes


def on_ranks(work, ranks, folder, *args):
    """What `work(index, folder, *args)` returns in each of so many processes."""
    mp.spawn(_keep_result, (work, folder, args), nprocs=ranks)
    return [pickle.loads((folder / f"result{index}").read_bytes()) for index in range(ranks)]


def _keep_result(index, work, folder, args):
    (folder / f"result{index}").write_bytes(pickle.dumps(work(index, folder, *args)))


def trace(config, prompts, new_tokens, index=0, rendezvous=None):
    with tracing(config, index, rendezvous) as tracer:
        for prompt in prompts:
            tracer.add(prompt, Sampling(new_tokens))
        tracer.finish()
    return tracer.traces()


@contextmanager
def tracing(config, index=0, rendezvous=None):
    shape = (config.max_step_tokens, config.model.architecture.hidden_size)
    latest = torch.zeros(shape, dtype=getattr(torch, config.dtype), device=config.device)
    forward, plan_step, parts = Model.__call__, Scheduler.plan, []

    def watched_forward(self, *args):
        states = forward(self, *args)
        latest[: len(states)] = states  # a copy on the device, so a CUDA graph repeats it
        return states

    def watched_plan(self):
        planned = plan_step(self)
        parts[:] = map(Part.of, planned.decodes + planned.prefills)
        return planned

    with (
        patch.object(Model, "__call__", watched_forward),
        patch.object(Scheduler, "plan", watched_plan),
    ):
        rank = Rank(config, index, rendezvous, lambda done, total: None)
        yield Tracer(rank, latest, parts)
    rank.close()


class Tracer:
    """Requests are numbered from 0, and may be added or aborted between any two steps."""

    def __init__(self, rank, latest, parts):
        self.rank, self._latest, self._parts = rank, latest, parts
        self.steps = []  # the parts of each
        self._tokens, self._states = [], defaultdict(dict)

    def add(self, prompt, sampling):
        self.rank.add(Request(number := len(self._tokens), prompt, sampling))
        self._tokens.append(list(prompt))
        return number

    def step(self):
        for token in self.rank.step():
            self._tokens[token.request].append(token.id)
        self.steps.append(parts := list(self._parts))
        rows = iter(self._latest[: sum(part.rows for part in parts)].clone())
        for part in parts:
            self._states[part.request].update(
                (part.start + n, next(rows)) for n in range(part.rows)
            )

    def finish(self):
        self.step()
        while not self.rank.idle:
            self.step()

    def traces(self):
        """That of an aborted request ends with the last token that both ran and is known."""
        prefills = Counter(part.request for step in self.steps for part in step if not part.start)
        traces = []
        for number, tokens in enumerate(self._tokens):
            states = [*self._states[number].values()][: len(tokens) - 1]
            logits = self.rank.model.logits(torch.stack(states))
            traces.append(Trace(tokens[: len(states) + 1], logits, prefills[number]))
        return traces
