"""The model families. Each is one file that reads a `config.json` into an `Architecture`."""

import reprlib
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from bringup.errors import InputError
from bringup.runtime.architecture import Architecture
from bringup.runtime.models import deepseek_v3, gpt_oss, granite, qwen3, qwen3_5
from bringup.runtime.plugins import FAMILY, plugins

Family = Callable[[dict[str, Any]], Architecture]
FAMILIES: dict[str, Family] = {
    "deepseek_v3": deepseek_v3.describe,
    "gpt_oss": gpt_oss.describe,
    "granitemoe": granite.describe,
    "qwen3_moe": qwen3.describe,
    "qwen3_5_moe": qwen3_5.describe,
    "qwen3_5_moe_text": qwen3_5.describe_text,
}


def describe(config: dict[str, Any]) -> Architecture:
    family, added = config.get("model_type"), plugins(FAMILY, taken=FAMILIES)
    if not isinstance(family, str) or family not in (*FAMILIES, *added):
        supported = ", ".join([*FAMILIES, *added])
        raise InputError(f"unsupported architecture {family!r}; supported: {supported}")
    if family in FAMILIES:
        return _read(FAMILIES[family], config)
    with (plugin := added[family]).blamed("failed on this config.json"):
        architecture = _read(plugin.load(), config)
    if not isinstance(architecture, Architecture):
        raise plugin.error(f"returned {reprlib.repr(architecture)}, not an Architecture")
    return architecture


def _read(family: Family, config: dict[str, Any]) -> Architecture:
    try:
        return family(config)
    except ValidationError as errors:
        error = errors.errors()[0]
        key, value = ".".join(map(str, error["loc"])), reprlib.repr(error["input"])
        if error["type"] == "missing":
            fault = "is missing"
        elif error["type"] == "literal_error":
            fault = f"is {value}, but only {error['ctx']['expected']} is supported"
        else:
            fault = f"is {value}: {error['msg'].lower()}"
        raise InputError(f"config.json: {key} {fault}") from None
