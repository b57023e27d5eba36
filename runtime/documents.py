"""Reads the JSON and YAML files that users hand in."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from bringup.errors import InputError


def read_json(path: Path) -> dict[str, Any]:
    return _read(path, json.loads, "JSON")


def read_yaml(path: Path) -> dict[str, Any]:
    return _read(path, yaml.safe_load, "YAML")


def _read(path: Path, parse: Callable[[str], Any], language: str) -> dict[str, Any]:
    try:
        document = parse(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{path} is not {language} in UTF-8: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold a {language} object, with keys and values")
    return document
