"""Runs requests on a real rank, and keeps the logits of every position."""

from collections import defaultdict
from typing import NamedTuple
from unittest.mock import patch

import torch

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


def trace(config, prompts, new_tokens, index=0, rendezvous=None):
    shape = (config.max_step_tokens, config.model.architecture.hidden_size)
    latest = torch.zeros(shape, dtype=getattr(torch, config.dtype), device=config.device)
    forward, plan, works = Model.__call__, Scheduler.plan, []

    def watched_forward(self, *args):
        states = forward(self, *args)
        latest[: len(states)] = states  # a copy on the device, so a CUDA graph repeats it
        return states

    def watched_plan(self):
        planned = plan(self)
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
    return [
        Trace(own, rank.model.logits(torch.stack([*states[number].values()])), prefills[number])
        for number, own in enumerate(tokens)
    ]
