"""Starts another engine's server as its file in `conf/engine` says, and always stops it."""

import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from bringup.errors import InputError
from bringup.pipeline.engines.settings import EngineSettings
from bringup.pipeline.engines.templates import render
from bringup.pipeline.machine import visible_gpus
from bringup.pipeline.redaction import redact
from bringup.pipeline.setup import Setup
from bringup.runtime.config import EngineConfig

STOP_SECONDS = 5  # less than an interrupted job gets


@dataclass(frozen=True)
class Server:
    url: str
    model: str | None
    process: subprocess.Popen[bytes] | None = None  # if it is ours to stop
    workers: set[psutil.Process] = field(default_factory=set)

    def note_workers(self) -> None:
        """While it lives: once it has died, they are no longer its children."""
        if self.process and self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                self.workers.update(psutil.Process(self.process.pid).children(recursive=True))


def installation(engine: EngineSettings) -> object:
    """What tells one install of the server from the next; None if it is not on the PATH."""
    program = shutil.which(engine.preset.command[0])
    return program and (program, Path(program).stat().st_mtime_ns)


@contextmanager
def started(
    setup: Setup, config: EngineConfig, placement: Path | None, folder: Path
) -> Iterator[Server]:
    """It may not listen yet. Its output goes to the job's log."""
    from bringup.runtime.server.app import LOOPBACK, bind

    with bind() as free:
        port = free.getsockname()[1]
    gpu = next((gpu.name for gpu in visible_gpus()), "*")
    preset = render(setup, config.model.weights, placement, folder, port, gpu)
    for name, text in preset.files.items():
        (folder / name).write_text(text, "utf-8")
    env = {name: value for name, value in os.environ.items() if name not in preset.env}
    env |= (added := {name: value for name, value in preset.env.items() if value})
    settings = [f"{name}={value}" for name, value in added.items()]
    print("starting", shlex.join(map(redact, [*settings, *preset.command])), flush=True)
    try:
        process = subprocess.Popen(preset.command, env=env, stdin=subprocess.DEVNULL)
    except OSError as error:
        raise InputError(f"cannot start {preset.command[0]}: {error.strerror}") from None
    server = Server(f"http://{LOOPBACK}:{port}", preset.model, process)
    try:
        yield server
    finally:
        server.note_workers()
        _stop(process, server.workers)


def _stop(process: subprocess.Popen[bytes], workers: set[psutil.Process]) -> None:
    process.terminate()
    deadline = time.monotonic() + STOP_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    process.kill()
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            worker.kill()
    process.wait()
