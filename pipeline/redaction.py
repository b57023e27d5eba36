"""Keeps credentials out of messages and MLflow."""

import re
from typing import Any

MASK = "***"
_NAME = r"(?:token|key|secret|password)"
# The value is one shell word. One that only names another variable, or a command, is no secret.
_ASSIGNMENT = re.compile(rf"""({_NAME}=)(?!"?\$)(?:'[^']*'|"(?:\\.|[^"\\])*"|[^\s;])+""", re.I)


def redact(text: str) -> str:
    return _ASSIGNMENT.sub(rf"\1{MASK}", re.sub(r"(?<=://)[^/\s\"]+@", f"{MASK}@", text))


def redact_settings(value: Any, name: str = "") -> Any:
    match value:
        case dict():
            return {key: redact_settings(each, str(key)) for key, each in value.items()}
        case list():
            return [redact_settings(each) for each in value]
        case str():
            return MASK if re.search(f"{_NAME}$", name, re.I) else redact(value)
    return value
