"""Refuses settings that an engine would ignore, or cannot load."""

from dataclasses import fields
from pathlib import Path

from bringup.errors import InputError
from bringup.kernels.table import load_current
from bringup.pipeline.engines.settings import NATIVE, EngineSettings
from bringup.pipeline.engines.templates import names_read, render
from bringup.pipeline.setup import Setup
from bringup.runtime.architecture import DeltaNetSpec
from bringup.runtime.config import EngineConfig
from bringup.runtime.models import describe


def check_engine(setup: Setup, nodes: int) -> None:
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
    read = names_read(engine)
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


def _settings_read(engine: EngineSettings) -> set[str]:
    always = {"name", "device", "max_length", "max_sequences"}
    if engine.is_native:
        return always | NATIVE
    if engine.is_url:
        return always | {"url", "model", "preset"}
    read = names_read(engine)
    named = {name.removeprefix("engine.") for name in read if name.startswith("engine.")}
    return always | named | {"args", "start_minutes", "preset", *["tp"] * ("dp" in read)}
