"""Ranks on the other nodes of a job.

The engine and each node's `host_ranks` share a private folder. It holds the engine's address and a
secret, and each rank's beacon and exit status. A rank talks to the engine over TCP.
"""

import hmac
import json
import secrets
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from bringup.runtime import beacon
from bringup.runtime.config import EngineConfig
from bringup.runtime.processes import (
    EngineError,
    LocalProcess,
    explain,
    stacks_of,
    stop_all,
)

ADDRESS, FAILED = "address.json", "failed"
JOIN_SECONDS = 600.0
POLL_SECONDS = 0.2
_HELLO_BYTES = 70  # the secret, and a rank


class RemoteProcess:
    """What the engine knows of a worker that another node started."""

    def __init__(self, index: int, folder: Path) -> None:
        self.index, self.beacon = index, folder / f"rank{index}"

    def is_stopped(self) -> bool:
        return False

    def ask_for_stacks(self) -> bool:
        self.beacon.with_name(FAILED).touch()  # they go to that node's log
        return False

    def cause_of_death(self) -> str:
        status, deadline = self.beacon.with_suffix(".status"), time.monotonic() + 5
        while not status.exists() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return status.read_text() if status.exists() else "its node was lost"

    def stop(self, grace: float) -> None:
        """Its node does that, once the job is over."""


def await_ranks(config: EngineConfig, folder: Path) -> dict[int, socket.socket]:
    """A connection from each rank of the other nodes. Nothing else is read from any other peer."""
    secret, joined = secrets.token_hex(32), dict[int, socket.socket]()
    wanted = {f"{secret}{n:6}".encode(): n for n in range(config.ranks_per_node, config.ranks)}
    with socket.create_server(("", 0)) as server:
        address = {"host": socket.gethostname(), "port": server.getsockname()[1], "secret": secret}
        _publish(folder / ADDRESS, json.dumps(address).encode())
        deadline = time.monotonic() + JOIN_SECONDS
        server.settimeout(1)
        while missing := sorted(set(wanted.values()) - set(joined)):
            if time.monotonic() > deadline:
                raise EngineError(f"ranks {missing} did not join within {JOIN_SECONDS:g} s")
            with suppress(OSError), server.accept()[0] as peer:
                peer.settimeout(5)
                hello = peer.recv(_HELLO_BYTES, socket.MSG_WAITALL)
                for expected, index in wanted.items():
                    if hmac.compare_digest(hello, expected):
                        joined[index] = peer.dup()
    return joined


def host_ranks(config: EngineConfig, node: int, folder: Path, is_over: Callable[[], bool]) -> None:
    """Runs this node's ranks, if the first node starts an engine, until the job is over."""
    while not (folder / ADDRESS).exists():
        if is_over():
            return
        time.sleep(POLL_SECONDS)
    address, first = json.loads((folder / ADDRESS).read_text()), node * config.ranks_per_node
    with ExitStack() as stack:
        beacons = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bringup-")))
        workers: list[LocalProcess] = []
        stack.callback(stop_all, workers, grace=0)
        for index in range(first, first + config.ranks_per_node):
            with socket.create_connection((address["host"], address["port"])) as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                connection.sendall(f"{address['secret']}{index:6}".encode())
                workers.append(LocalProcess(index, connection, beacons))
        while not (folder / FAILED).exists() and not is_over():
            for worker in workers:
                _mirror(worker, folder)
            time.sleep(POLL_SECONDS)
        if (folder / FAILED).exists():
            print(stacks_of(workers), flush=True)


def _mirror(worker: LocalProcess, folder: Path) -> None:
    """Beacons are mapped memory, which a shared file system would not carry."""
    copy, status = folder / worker.beacon.name, worker.status()
    if beacon.read(worker.beacon) != beacon.read(copy):
        _publish(copy, worker.beacon.read_bytes())
    if status is not None and not copy.with_suffix(".status").exists():
        _publish(copy.with_suffix(".status"), explain(status).encode())


def _publish(file: Path, content: bytes) -> None:
    draft = file.with_name(f".{file.name}")
    draft.write_bytes(content)
    draft.replace(file)
