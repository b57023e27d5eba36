"""A rank without a model, to test what stands in front of it. It repeats each prompt for ever."""

import asyncio
import ctypes
import itertools
import os
import signal
import time
from functools import partial

from bringup.errors import InputError
from bringup.runtime import beacon
from bringup.runtime.architecture import Architecture, MoeSpec
from bringup.runtime.config import EngineConfig, ModelSource, RandomWeights
from bringup.runtime.engine import Engine
from bringup.runtime.request import ExpertActivity, RankInfo, Token

VOCAB = 1000
EOS = VOCAB - 1
MAX_LENGTH = 50_000
ARCHITECTURE = Architecture("fake", "model", VOCAB, 8, MAX_LENGTH, (), MoeSpec(4, 2, 8), 1e-6)
RANDOM = ModelSource(ARCHITECTURE, RandomWeights())

FAULTS = {
    "raise": lambda: 1 / 0,
    "refuse": lambda: refuse("no room for the cache"),
    "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: (os.kill(os.getpid(), signal.SIGSTOP), time.sleep(600)),
    "hang": lambda: [ctypes.PyDLL(None).sleep(600) for _ in range(9)],  # in C, and holding the GIL
}


def refuse(reason):
    raise InputError(reason)


class FakeRank:
    """Its activity counts the steps that had work, and the tokens that it made."""

    def __init__(
        self,
        config,
        index,
        rendezvous,
        progress,
        fault=None,
        when=None,
        pause=0.001,
        lockstep=False,
        load_seconds=0.0,
    ):
        self.lockstep = lockstep
        self.fault = FAULTS[fault] if fault and index == config.ranks - 1 else lambda: None
        if when == "load":
            self.fault()
        time.sleep(loading := load_seconds * index)
        progress(1, 1)
        sizes = config.max_length, 0, loading
        self.info = RankInfo("cpu", "fake", *["none"] * 3, "defaults", *sizes)
        self.idle, self.pause = True, pause
        self.running, self.steps, self.tokens = {}, 0, 0

    def add(self, request):
        self.running[request.id] = request.sampling, enumerate(itertools.cycle(request.prompt), 1)

    def abort(self, request_id):
        self.running.pop(request_id, None)

    def step(self):
        beacon.enter("planning a step")
        self.idle = not self.running
        if self.idle:
            return []
        self.fault()
        if self.lockstep:  # as if it were ahead of its peers, and waiting for them
            for _ in range(1000):
                beacon.enter("dispatch")
            time.sleep(600)
        time.sleep(self.pause)
        tokens = []
        for request_id, (sampling, source) in self.running.items():
            count, token = next(source)
            full = "length" if count == sampling.max_tokens else None
            tokens.append(
                Token(request_id, token, "stop" if token in sampling.stop_tokens else full)
            )
        for token in tokens:
            if token.finish:
                self.abort(token.request)
        self.steps, self.tokens = self.steps + 1, self.tokens + len(tokens)
        return tokens

    def activity(self):
        return ExpertActivity(self.steps, self.tokens)

    def take_rounds(self):
        return []

    def close(self):
        pass


def fake_engine(ranks=1, model=RANDOM, max_length=MAX_LENGTH, stall_seconds=120, **behaviour):
    config = EngineConfig(model, ranks, max_length=max_length, stall_seconds=stall_seconds)
    return Engine(config, load=partial(FakeRank, **behaviour))


async def goes_quiet(engine):
    """Whether the ranks stop making tokens, long before a request of MAX_LENGTH would end."""
    for _ in range(50):
        before = await engine.activity()
        await asyncio.sleep(0.05)
        if await engine.activity() == before:
            return True
    return False
