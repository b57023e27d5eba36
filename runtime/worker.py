"""A rank's process, and the messages between it and the engine.

The two ends of a private connection trade pickles: at most one each way in a step.
"""

import contextlib
import ctypes
import os
import pickle
import select
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from bringup.errors import InputError
from bringup.runtime import beacon
from bringup.runtime.collector import rare_collections
from bringup.runtime.config import EngineConfig, Progress
from bringup.runtime.request import Request

if TYPE_CHECKING:
    from bringup.runtime.rank import Rank

RankLoader = Callable[[EngineConfig, int, Path, Progress], "Rank"]

HEADER = struct.Struct("<Q")  # the length of the pickle that follows
# An idle rank steps this often, for a peer that heard of work a step early and for the watchdog.
IDLE_SECONDS = 0.05
PR_SET_PDEATHSIG = 1


class Start(NamedTuple):
    load: RankLoader
    config: EngineConfig
    rank: int
    rendezvous: Path


@dataclass
class Orders:
    add: list[Request] = field(default_factory=list)
    abort: list[int] = field(default_factory=list)
    questions: list[methodcaller] = field(default_factory=list)  # for the `Rank`; each is answered


class Loading(NamedTuple):
    done: int
    total: int


class Failure(NamedTuple):
    cause: str
    traceback: str
    bad_input: bool

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        bad_input = isinstance(error, InputError)
        cause = str(error) if bad_input else f"{type(error).__name__}: {error}"
        return cls(cause, "".join(traceback.format_exception(error)), bad_input)


def pack(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


class Pipe:
    """The rank's end. Raises EOFError once the engine has closed the other."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)  # a child that kept it open would hide our death
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)

    def ready(self, seconds: float) -> bool:
        return bool(self._poll.poll(seconds * 1000))

    def send(self, message: object) -> None:
        self._socket.sendall(pack(message))

    def receive(self) -> Any:
        (size,) = HEADER.unpack(self._read(HEADER.size))
        return pickle.loads(self._read(size))

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (part := self._socket.recv(size - len(data))):
                raise EOFError
            data += part
        return data


def load_rank(config: EngineConfig, index: int, rendezvous: Path, progress: Progress) -> "Rank":
    from bringup.runtime.rank import Rank  # torch stays out of the engine's process

    return Rank(config, index, rendezvous, progress)


def run(pipe: Pipe) -> None:
    load, config, index, rendezvous = pipe.receive()
    rank = load(config, index, rendezvous, lambda done, total: pipe.send(Loading(done, total)))
    pipe.send(rank.info)
    with rare_collections():
        _serve(pipe, rank, index)


def _serve(pipe: Pipe, rank: "Rank", index: int) -> None:
    while True:
        wait = IDLE_SECONDS if rank.idle else 0
        while pipe.ready(wait):
            wait = 0
            try:
                orders: Orders = pipe.receive()
            except EOFError:
                rank.close()
                return
            for request in orders.add:
                rank.add(request)
            for request_id in orders.abort:
                rank.abort(request_id)
            for question in orders.questions:
                pipe.send(question(rank))
        if tokens := rank.step():
            pipe.send(list(map(tuple, tokens)))  # plain tuples pickle several times faster
        for finished in rank.take_rounds():
            if index == 0:  # all ranks have the same
                pipe.send(finished)


def die_with(parent: int) -> None:
    """A rank stuck in a collective never sees its pipe close, so have the kernel kill it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit(1)


def main() -> None:
    descriptor, parent = map(int, sys.argv[1:3])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the engine, which stops us
    die_with(parent)
    beacon.light(Path(sys.argv[3]))
    pipe = Pipe(descriptor)
    try:
        run(pipe)
    except Exception as error:
        with contextlib.suppress(EOFError, OSError):
            pipe.send(Failure.of(error))
            # Leaving now would break the other ranks' collectives, and they would take the blame.
            while True:
                pipe.receive()
    sys.stdout.flush()
    os._exit(0)  # tearing torch down takes a second, and can hang on a peer that has left
