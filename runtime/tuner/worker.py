"""A process that times candidates on one GPU, and is replaced when one of them faults or hangs."""

import math
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import bringup
from bringup.errors import InputError
from bringup.kernels.search import Case, Timer, Unusable
from bringup.runtime.processes import explain, python_command
from bringup.runtime.worker import Failure, die_with

POLL_SECONDS = 0.05


class Survey(NamedTuple):
    gpu: str
    triton: str
    file: str  # where the settings belong, in a folder of results
    cases: list[Case]  # the ops that matter most come first


Loaded = tuple[Survey, Mapping[tuple[str, int], Timer]]  # by key and token count
Loader = Callable[[], Loaded]


class OutOfTime(Exception):
    pass


class Lost(Exception):
    """The process is gone. Its arguments are "fault" or "hang", and the cause."""


class Limits:
    """The budget runs from when this is made."""

    def __init__(
        self, seconds: float, hang_seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.hang_seconds, self.clock = hang_seconds, clock
        self.cancelled, self._deadline = threading.Event(), clock() + seconds

    def check(self) -> None:
        if self.cancelled.is_set() or self.clock() >= self._deadline:
            raise OutOfTime


class Worker:
    """`python` is the interpreter of another environment. It is given our package, and no other."""

    _pipe: Connection
    _survey: Survey | None

    def __init__(self, load: Loader, gpu: str, limits: Limits, python: str | None = None) -> None:
        self.limits, self._load = limits, load
        self._command, environment = python_command(__name__)
        if python:
            paths = filter(None, [str(Path(bringup.__file__).parents[1]), os.getenv("PYTHONPATH")])
            self._command[0], environment["PYTHONPATH"] = python, os.pathsep.join(paths)
        self._environment = environment | {"CUDA_VISIBLE_DEVICES": gpu}
        self._start()

    def survey(self) -> Survey:
        """Waits until the process has made its inputs."""
        self.limits.check()
        if self._pipe.closed:
            self._start()
        if self._survey is None:
            try:
                self._survey = self._receive(math.inf)
            except Lost as lost:
                raise RuntimeError(f"a tuning process did not start: {lost.args[1]}") from None
        return self._survey

    def ask(self, case: Case, method: str, *args: object, patience: int = 1) -> Any:
        """Calls a method of the case's `Timer`, which may take `patience` times `hang_seconds`."""
        self.survey()
        seconds = patience * self.limits.hang_seconds
        if isinstance(reply := self._receive(seconds, (case[:2], method, args)), Unusable):
            raise reply
        return reply

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def _start(self) -> None:
        self._survey = None
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [*self._command, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=self._environment,
            )
        with suppress(OSError):  # `_receive` tells why
            self._pipe.send(self._load)

    def _receive(self, seconds: float, request: object = None) -> Any:
        until = self.limits.clock() + seconds
        try:
            if request:
                self._pipe.send(request)
            while not self._pipe.poll(POLL_SECONDS):
                is_late = self.limits.clock() >= until
                self.limits.check()  # the budget's end is no fault of the candidate's
                if is_late:
                    self.stop()
                    raise Lost("hang", f"no answer in {seconds:g} s")
            reply = self._pipe.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)  # its pipe closes before it has a status
            self.stop()
            raise Lost("fault", explain(self._process.returncode)) from None
        if isinstance(reply, Failure):
            self.stop()
            raise InputError(reply.cause) if reply.bad_input else Lost("fault", reply.cause)
        return reply


def _serve(pipe: Connection) -> None:
    survey, timers = pipe.recv()()
    pipe.send(survey)
    while True:
        case, method, args = pipe.recv()
        try:
            pipe.send(getattr(timers[case], method)(*args))
        except Unusable as error:
            pipe.send(error)


def main() -> None:
    descriptor, parent = map(int, sys.argv[1:3])
    for number in signal.SIGINT, signal.SIGTERM:  # or a candidate would be blamed for our end
        signal.signal(number, signal.SIG_IGN)
    die_with(parent)
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    try:
        _serve(pipe)
    except Exception as error:
        traceback.print_exc()
        with suppress(OSError):
            pipe.send(Failure.of(error))
    os._exit(1)  # tearing a poisoned context down can hang
