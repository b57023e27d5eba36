"""The ranks' processes as the engine sees them: started together, and stopped together."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from bringup.errors import InputError
from bringup.runtime import beacon
from bringup.runtime.worker import HEADER, Failure, Orders, Start, pack

BLAME_SECONDS = 0.1
DUMP_SECONDS = 0.3  # for a rank to write its stacks


class EngineError(RuntimeError):
    """The engine cannot go on. The message names the rank and the cause."""


def python_command(module: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run a module's `main` with this process's import path."""
    command = [sys.executable, "-P", "-c", f"from {module} import main; main()"]
    return command, os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


class RankProcess:
    def __init__(self, start: Start) -> None:
        self.index, self.beacon = start.rank, start.beacon
        self.orders = Orders()  # not yet sent
        self._start = start
        self._writer: asyncio.StreamWriter | None = None
        self._socket, theirs = socket.socketpair()
        command, environment = python_command("bringup.runtime.worker")
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
            )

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
            cause, where = _explain(self.stop(5)), beacon.read(self.beacon).operation
            raise EngineError(f"rank {self.index} died: {cause}, in {where}") from None

    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        (self._writer or self._socket).close()

    def stop(self, grace: float) -> int:
        """Kills the process unless it ends within `grace` seconds, and returns its status."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._process.kill()
        return self._process.wait()


def send_orders(ranks: Sequence[RankProcess]) -> None:
    # Ranks step together, so work for one wakes all. Packing first keeps the sends close together.
    wake = any(rank.orders.add for rank in ranks)
    messages = [(rank, pack(rank.orders)) for rank in ranks if wake or rank.orders != Orders()]
    for rank, packed in messages:
        rank.orders = Orders()
        rank.send(packed)


def stacks_of(ranks: Sequence[RankProcess]) -> str:
    """Where every thread of every living rank is."""
    files = {rank: beacon.stacks_file(rank.beacon) for rank in ranks}
    files = {rank: file for rank, file in files.items() if file.exists()}
    for rank in files:
        rank.send_signal(beacon.DUMP_STACKS)
        rank.send_signal(signal.SIGCONT)
    time.sleep(DUMP_SECONDS)
    return "\n".join(
        f"rank {rank.index}, last in {beacon.read(rank.beacon).operation}:\n{file.read_text()}"
        for rank, file in files.items()
    )


def stop_all(ranks: Sequence[RankProcess], grace: float) -> None:
    for rank in ranks:
        rank.hang_up()
    deadline = time.monotonic() + grace
    for rank in ranks:
        rank.stop(max(0, deadline - time.monotonic()))


def _explain(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    hint = " (out of memory?)" if status == -signal.SIGKILL else ""
    return f"killed by {signal.Signals(-status).name}{hint}"
