"""The model families. Each is one file that reads a `config.json` into an `Architecture`."""

import reprlib
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from bringup.errors import InputError
from bringup.runtime.architecture import Architecture
from bringup.runtime.models import gpt_oss, granite, qwen3, qwen3_5

FAMILIES: dict[str, Callable[[dict[str, Any]], Architecture]] = {
    "gpt_oss": gpt_oss.describe,
    "granitemoe": granite.describe,
    "qwen3_moe": qwen3.describe,
    "qwen3_5_moe": qwen3_5.describe,
    "qwen3_5_moe_text": qwen3_5.describe_text,
}


def describe(config: dict[str, Any]) -> Architecture:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise InputError(f"unsupported architecture {family!r}; supported: {', '.join(FAMILIES)}")
    try:
        return FAMILIES[family](config)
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
