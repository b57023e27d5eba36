"""Starts another engine's server as its file in `conf/engine` says, and always stops it."""

import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import psutil
from jinja2 import StrictUndefined, Template, TemplateError, nodes
from jinja2.sandbox import SandboxedEnvironment

from bringup.errors import InputError
from bringup.pipeline.engines.settings import EngineSettings
from bringup.pipeline.setup import Setup
from bringup.runtime.config import EngineConfig

STOP_SECONDS = 5  # less than an interrupted job gets
_JINJA = SandboxedEnvironment(undefined=StrictUndefined)


def check(setup: Setup, nodes: int) -> None:
    """Refuses what the engine would ignore, or cannot load."""
    engine, default = setup.engine, EngineSettings()
    if not (engine.is_native or engine.is_url or engine.preset.command):
        raise InputError(f"engine.name={engine.name} is not native or url, and has no preset")
    for name in (each.name for each in fields(engine)):
        if name not in _settings_read(engine) and getattr(engine, name) != getattr(default, name):
            raise InputError(f"engine={engine.name} would ignore engine.{name}")
    if engine.is_url and not (engine.url or "").startswith(("http://", "https://")):
        raise InputError("engine=url needs engine.url, such as http://127.0.0.1:8000")
    if engine.is_url and "@" in str(engine.url):
        raise InputError("engine.url is logged, so give its key as BRINGUP_API_KEY instead")
    if engine.is_native or engine.is_url:
        return
    for name in "tp", "ep":
        if (size := getattr(engine, name)) is not None and (size < 1 or setup.ranks % size):
            raise InputError(f"engine.{name}={size} must divide ranks={setup.ranks}")
    if engine.tuned and not any(Path(engine.tuned).expanduser().rglob("*.json")):
        raise InputError(f"engine.tuned={engine.tuned} is no folder with JSON files")
    variables = _variables(setup, Path("checkpoint"), Path("placement"), Path("folder"), 0)
    rendered = [_render(text, variables) for text in _templates(engine)]
    reasons = [
        *rendered[: len(engine.preset.refusals)],
        "it needs a checkpoint, not random weights" * setup.random_weights,
        "it is started on one node only" * (nodes > 1),
    ]
    if reason := next(filter(None, reasons), None):
        raise InputError(f"engine={engine.name} is refused: {reason}")


def installation(engine: EngineSettings) -> object:
    """What tells one install of the server from the next; None if it is not on the PATH."""
    program = shutil.which(engine.preset.command[0])
    return program and (program, Path(program).stat().st_mtime_ns)


@contextmanager
def started(
    setup: Setup, config: EngineConfig, placement: Path | None, folder: Path
) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """The URL at which it will listen, and its process. Its output goes to the job's log."""
    from bringup.runtime.server.app import LOOPBACK, bind

    with bind() as free:
        port = free.getsockname()[1]
    engine, preset = setup.engine, setup.engine.preset
    variables = _variables(setup, config.model.weights, placement, folder, port)
    for name, text in preset.files.items():
        (folder / name).write_text(_render(text, variables), "utf-8")
    command = [*filter(None, (_render(part, variables) for part in preset.command))]
    env = {name: value for name, text in preset.env.items() if (value := _render(text, variables))}
    print("starting", shlex.join(command), flush=True)
    process = subprocess.Popen([*command, *engine.args], env=os.environ | env)
    try:
        yield f"http://{LOOPBACK}:{port}", process
    finally:
        _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    workers = []
    with suppress(psutil.NoSuchProcess):
        workers = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    deadline = time.monotonic() + STOP_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    process.kill()
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            worker.kill()
    process.wait()


def _variables(
    setup: Setup, checkpoint: object, placement: Path | None, folder: Path, port: int
) -> dict[str, Any]:
    engine = setup.engine
    tuned = engine.tuned and str(Path(engine.tuned).expanduser().resolve())
    ep = engine.ep or setup.ranks
    return {
        "engine": replace(
            engine, device=setup.device, max_length=setup.max_length, ep=ep, tuned=tuned
        ),
        "ranks": setup.ranks,
        "dp": setup.ranks // engine.tp,
        "name": setup.name,
        "family": setup.config["model_type"],
        "experts": setup.architecture.moe.experts,
        "formats": {"expert": "bf16", "projection": "bf16"} | setup.formats,
        "eplb": setup.eplb,
        "slots": setup.slots,
        "checkpoint": str(checkpoint),
        "placement": str(placement) if setup.eplb.name != "none" else None,
        "folder": str(folder),
        "port": port,
    }


def _templates(engine: EngineSettings) -> list[str]:
    preset = engine.preset
    return [*preset.refusals, *preset.command, *preset.env.values(), *preset.files.values()]


def _settings_read(engine: EngineSettings) -> set[str]:
    always = {"name", "device", "max_length"}
    if engine.is_native:
        return always | {each.name for each in fields(EngineConfig)} - {"model"}
    if engine.is_url:
        return always | {"url", "model", "preset"}
    with _template_errors():
        trees = [_JINJA.parse(text) for text in _templates(engine)]
    named = {node.attr for tree in trees for node in tree.find_all(nodes.Getattr)}
    return always | named | {"args", "start_minutes", "preset"}


def _render(text: str, variables: dict[str, Any]) -> str:
    with _template_errors():
        return _compile(text).render(variables).strip()


@cache
def _compile(text: str) -> Template:
    return _JINJA.from_string(text)


@contextmanager
def _template_errors() -> Iterator[None]:
    try:
        yield
    except TemplateError as error:
        raise InputError(f"engine.preset has a bad template: {error}") from None
