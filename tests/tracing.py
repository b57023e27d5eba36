"""Runs requests on a real rank, and keeps the logits of every position."""

import pickle
from collections import defaultdict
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
    shape = (config.max_step_tokens, config.model.architecture.hidden_size)
    latest = torch.zeros(shape, dtype=getattr(torch, config.dtype), device=config.device)
    forward, plan_step, works = Model.__call__, Scheduler.plan, []

    def watched_forward(self, *args):
        states = forward(self, *args)
        latest[: len(states)] = states  # a copy on the device, so a CUDA graph repeats it
        return states

    def watched_plan(self):
        planned = plan_step(self)
        works[:] = planned.decodes + planned.prefills
        return planned

    tokens = [list(prompt) for prompt in prompts]
    states, prefills = defaultdict(dict), defaultdict(int)
    with (
        patch.object(Model, "__call__", watched_forward),
        patch.object(Scheduler, "plan", watched_plan),
    ):
        rank = Rank(config, index, rendezvous, lambda done, total: None)
        for number, prompt in enumerate(prompts):
            rank.add(Request(number, prompt, Sampling(new_tokens)))
        while True:
            for token in rank.step():
                tokens[token.request].append(token.id)
            if rank.idle:
                break
            rows = iter(latest.clone())
            for sequence, start, count, _ in works:
                prefills[sequence.request.id] += start == 0
                states[sequence.request.id].update({start + i: next(rows) for i in range(count)})
    rank.close()
    logits = [rank.model.logits(torch.stack([*states[n].values()])) for n in range(len(tokens))]
    return [Trace(own, logits[number], prefills[number]) for number, own in enumerate(tokens)]
