"""The model families. Each is one file that reads a `config.json` into an `Architecture`."""

from collections.abc import Callable
from typing import Any

from bringup.errors import InputError
from bringup.runtime.architecture import Architecture
from bringup.runtime.models import granite, qwen3_5

FAMILIES: dict[str, Callable[[dict[str, Any]], Architecture]] = {
    "granitemoe": granite.describe,
    "qwen3_5_moe": qwen3_5.describe,
}


def describe(config: dict[str, Any]) -> Architecture:
    family = config.get("model_type")
    if family not in FAMILIES:
        raise InputError(f"unsupported architecture {family!r}; supported: {', '.join(FAMILIES)}")
    return FAMILIES[family](config)
