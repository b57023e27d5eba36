"""Starts another engine's server as its file in `conf/engine` says, and always stops it."""

import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil
from jinja2 import StrictUndefined, Template, TemplateError, nodes
from jinja2.sandbox import SandboxedEnvironment

from bringup.errors import InputError
from bringup.kernels.table import load_current
from bringup.pipeline.engines.settings import NATIVE, EngineSettings, Preset
from bringup.pipeline.machine import visible_gpus
from bringup.pipeline.redaction import redact
from bringup.pipeline.setup import Setup
from bringup.runtime.architecture import DeltaNetSpec
from bringup.runtime.config import EngineConfig
from bringup.runtime.documents import read_json
from bringup.runtime.models import describe

STOP_SECONDS = 5  # less than an interrupted job gets
_JINJA = SandboxedEnvironment(undefined=StrictUndefined)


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


def check(setup: Setup, nodes: int) -> None:
    """Refuses what the engine would ignore, or cannot load."""
    engine, default = setup.engine, EngineSettings()
    if not (engine.is_native or engine.is_url or engine.preset.command):
        raise InputError(f"engine.name={engine.name} is not native or url, and has no preset")
    for name in sorted({each.name for each in fields(engine)} - _settings_read(engine)):
        if getattr(engine, name) != getattr(default, name):
            raise InputError(f"engine={engine.name} would ignore engine.{name}")
    if engine.is_url and not (engine.url or "").startswith(("http://", "https://")):
        raise InputError("engine=url needs engine.url, such as http://127.0.0.1:8000")
    if engine.is_url and "@" in str(engine.url):
        raise InputError("engine.url is logged, so give its key as BRINGUP_API_KEY instead")
    if not engine.is_native and setup.architecture.layers != describe(setup.config).layers:
        raise InputError(f"model.layers needs engine=native, not engine={engine.name}")
    if table := engine.launch_table_file:
        load_current(table)
    if engine.is_native or engine.is_url:
        return
    for name in "tp", "ep":
        if (size := getattr(engine, name)) is not None and (size < 1 or setup.ranks % size):
            raise InputError(f"engine.{name}={size} must divide ranks={setup.ranks}")
    for mixer in setup.architecture.mixers:
        heads = mixer.key_heads if isinstance(mixer, DeltaNetSpec) else mixer.heads
        if heads % engine.tp:
            raise InputError(f"engine.tp={engine.tp} must divide the {heads} heads of a layer")
    if engine.tuned and not any(Path(engine.tuned).expanduser().rglob("*.json")):
        raise InputError(f"engine.tuned={engine.tuned} is no folder with JSON files")
    read = _names_read(engine)
    for setting, is_ignored in {
        f"ranks={setup.ranks}": setup.ranks > 1 and not read & {"ranks", "dp", "engine.tp"},
        f"eplb={setup.eplb.name}": setup.eplb.name != "none" and not read & {"eplb", "placement"},
        "eplb.window_tokens": setup.eplb.window_tokens != EngineConfig.window_tokens
        and "eplb.window_tokens" not in read,
    }.items():
        if is_ignored:
            raise InputError(f"engine={engine.name} would ignore {setting}")
    if setup.random_weights:
        raise InputError(f"engine={engine.name} needs a checkpoint, not random weights")
    if nodes > 1:
        raise InputError(f"engine={engine.name} starts on one node only, not on {nodes}")
    render(setup, "checkpoint", Path("placement"), Path("folder"), 0)


def render(
    setup: Setup,
    checkpoint: object,
    placement: Path | None,
    folder: Path,
    port: int,
    gpu: str = "*",
) -> Preset:
    """The preset with its templates filled in, unless it refuses. Only a job knows its `gpu`."""
    engine, preset = setup.engine, setup.engine.preset
    variables = _variables(setup) | {
        "checkpoint": str(checkpoint),
        "placement": str(placement) if setup.eplb.name != "none" else None,
        "folder": str(folder),
        "port": port,
        "gpu": re.sub(r"[\s/]+", "_", gpu),
    }

    def fill(text: str) -> str:
        with _template_errors():
            return _compile(text).render(variables).strip()

    if reason := next(filter(None, map(fill, preset.refusals)), None):
        raise InputError(f"engine={engine.name} is refused: {' '.join(reason.split())}")
    return replace(
        preset,
        command=[*filter(None, map(fill, preset.command)), *engine.args],
        env={name: fill(text) for name, text in preset.env.items()},
        files={name: fill(text) for name, text in preset.files.items()},
        model=fill(preset.model),
    )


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


def _variables(setup: Setup) -> dict[str, Any]:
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
        "family": setup.config["model_type"].removesuffix("_text"),
        "moe": setup.architecture.moe,
        "formats": {"expert": "bf16", "projection": "bf16"} | setup.formats,
        "eplb": setup.eplb,
        "slots": setup.architecture.moe.experts if setup.eplb.name == "none" else setup.slots,
        "tuned_keys": partial(_tuned_keys, tuned),
    }


def _tuned_keys(folder: str | None, pattern: str) -> list[str]:
    """Of the files that match. Only `*` is special, and stops at a comma or a slash."""
    if not folder:
        return []
    keys: list[str] = []
    wanted = "[^,/]*".join(map(re.escape, pattern.split("*")))
    for file in Path(folder).rglob("*.json"):
        if re.fullmatch(wanted, str(file.relative_to(folder))):
            keys += read_json(file)
    return keys


def _settings_read(engine: EngineSettings) -> set[str]:
    always = {"name", "device", "max_length", "max_sequences"}
    if engine.is_native:
        return always | NATIVE
    if engine.is_url:
        return always | {"url", "model", "preset"}
    read = _names_read(engine)
    named = {name.removeprefix("engine.") for name in read if name.startswith("engine.")}
    return always | named | {"args", "start_minutes", "preset", *["tp"] * ("dp" in read)}


def _names_read(engine: EngineSettings) -> set[str]:
    """By its templates, such as `ranks` and `engine.tp`."""
    preset = engine.preset
    texts = [*preset.refusals, *preset.command, *preset.env.values(), *preset.files.values()]
    with _template_errors():
        return {name for text in texts for name in _names_in(text)}


@cache
def _names_in(text: str) -> list[str]:
    tree = _JINJA.parse(text)
    return [node.name for node in tree.find_all(nodes.Name)] + [
        f"{node.node.name}.{node.attr}"
        for node in tree.find_all(nodes.Getattr)
        if isinstance(node.node, nodes.Name)
    ]


@cache
def _compile(text: str) -> Template:
    return _JINJA.from_string(text)


@contextmanager
def _template_errors() -> Iterator[None]:
    try:
        yield
    except (TemplateError, TypeError, ArithmeticError) as error:
        raise InputError(f"engine.preset has a bad template: {error}") from None
