"""The ranks' processes as the engine sees them: started together, and stopped together."""

import asyncio
import contextlib
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import psutil

from bringup.errors import InputError
from bringup.runtime import beacon
from bringup.runtime.worker import HEADER, Failure, Orders, Start, pack

BLAME_SECONDS = 0.1
DUMP_SECONDS = 0.3  # for a rank to write its stacks
MANY_SOCKETS = 2**16


class EngineError(RuntimeError):
    """The engine cannot go on. The message names the rank and the cause."""


def python_command(module: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run a module's `main` with this process's import path."""
    command = [sys.executable, "-P", "-c", f"from {module} import main; main()"]
    return command, os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def allow_many_sockets() -> None:
    """Many systems let a process open 1,024 files until it asks for more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < MANY_SOCKETS:
        wanted = MANY_SOCKETS if hard == resource.RLIM_INFINITY else min(hard, MANY_SOCKETS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Process(Protocol):
    """A rank's worker, on this node or another."""

    index: int
    beacon: Path

    def is_stopped(self) -> bool: ...

    def ask_for_stacks(self) -> bool:
        """Whether it will write them beside its beacon."""

    def cause_of_death(self) -> str: ...

    def stop(self, grace: float) -> None:
        """Kills the process unless it ends within `grace` seconds."""


class LocalProcess:
    def __init__(self, index: int, connection: socket.socket, beacons: Path) -> None:
        self.index, self.beacon = index, beacons / f"rank{index}"
        command, environment = python_command("bringup.runtime.worker")
        self._process = subprocess.Popen(
            [*command, str(connection.fileno()), str(os.getpid()), self.beacon],
            stdin=subprocess.DEVNULL,
            pass_fds=[connection.fileno()],
            env=environment,
        )

    def status(self) -> int | None:
        return self._process.poll()

    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False

    def ask_for_stacks(self) -> bool:
        if listening := beacon.stacks_file(self.beacon).exists():
            self._process.send_signal(beacon.DUMP_STACKS)
            self._process.send_signal(signal.SIGCONT)
        return listening

    def cause_of_death(self) -> str:
        self.stop(5)
        return explain(self._process.returncode)

    def stop(self, grace: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._process.kill()
        self._process.wait()


class RankProcess:
    """A worker, and the connection to it."""

    def __init__(self, start: Start, connection: socket.socket, process: Process) -> None:
        self.index, self.process = start.rank, process
        self.orders = Orders()  # not yet sent
        self._start, self._socket = start, connection
        self._writer: asyncio.StreamWriter | None = None

    async def connect(self) -> None:
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self.send(pack(self._start))

    def send(self, packed: bytes) -> None:
        """Never blocks, since the rank may itself be blocked on sending to us."""
        if self._writer and not self._writer.is_closing():
            self._writer.write(packed)

    async def listen(self, receive: Callable[[int, Any], None]) -> None:
        """Hands on each message, and ends only by raising the reason that the rank failed."""
        while not isinstance(message := await self._next(), Failure):
            receive(self.index, message)
        if message.bad_input:
            raise InputError(f"rank {self.index}: {message.cause}")
        # If a peer's death caused this, let the peer be reported first.
        await asyncio.sleep(BLAME_SECONDS)
        error = EngineError(f"rank {self.index} failed: {message.cause}")
        error.add_note(message.traceback)
        raise error

    async def _next(self) -> Any:
        try:
            (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            return pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            cause, where = self.process.cause_of_death(), beacon.read(self.process.beacon).operation
            raise EngineError(f"rank {self.index} died: {cause}, in {where}") from None

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        (self._writer or self._socket).close()


def send_orders(ranks: Sequence[RankProcess]) -> None:
    # Ranks step together, so work for one wakes all. Packing first keeps the sends close together.
    wake = any(rank.orders.add for rank in ranks)
    messages = [(rank, pack(rank.orders)) for rank in ranks if wake or rank.orders != Orders()]
    for rank, packed in messages:
        rank.orders = Orders()
        rank.send(packed)


def stacks_of(processes: Sequence[Process]) -> str:
    """Where every thread of every living rank is."""
    asked = [process for process in processes if process.ask_for_stacks()]
    time.sleep(DUMP_SECONDS)
    return "\n".join(
        f"rank {each.index}, last in {beacon.read(each.beacon).operation}:\n"
        + beacon.stacks_file(each.beacon).read_text()
        for each in asked
    )


def stop_all(processes: Sequence[Process], grace: float) -> None:
    deadline = time.monotonic() + grace
    for process in processes:
        process.stop(max(0, deadline - time.monotonic()))


def explain(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    hint = " (out of memory?)" if status == -signal.SIGKILL else ""
    return f"killed by {signal.Signals(-status).name}{hint}"
