"""Fills in the templates of a preset."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateError, nodes
from jinja2.sandbox import SandboxedEnvironment

from bringup.errors import InputError
from bringup.pipeline.engines.settings import EngineSettings, Preset
from bringup.pipeline.setup import Setup
from bringup.runtime.documents import read_json

_JINJA = SandboxedEnvironment(undefined=StrictUndefined)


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


def names_read(engine: EngineSettings) -> set[str]:
    """By its templates, such as `ranks` and `engine.tp`."""
    preset = engine.preset
    texts = [*preset.refusals, *preset.command, *preset.env.values(), *preset.files.values()]
    texts.append(preset.model)
    with _template_errors():
        return {name for text in texts for name in _names_in(text)}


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
        "slots": setup.foreign_slots,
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
