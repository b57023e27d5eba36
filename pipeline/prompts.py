"""The one reader of prompts files."""

import json
from pathlib import Path

from bringup.errors import InputError

SAMPLE = Path(__file__).with_name("sample_prompts.txt")
FIELDS = ("prompt", "text", "question")


def prompts_file(setting: str) -> Path:
    """The file that a `prompts` setting names: `sample` is the embedded, model-written set."""
    return SAMPLE if setting == "sample" else Path(setting).expanduser()


def read_lines(path: Path) -> list[tuple[str, str]]:
    """The lines that are not blank, each after its place, for error messages."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    return [(f"{path}, line {n}", line) for n, line in enumerate(lines, 1) if line.strip()]


def read_prompts(path: Path) -> list[str]:
    """One prompt a line: JSON in a `.jsonl` or `.json` file, else text."""
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    prompts = [_from_json(line, where) if is_json else line for where, line in read_lines(path)]
    if not prompts:
        raise InputError(f"{path} holds no prompts")
    return prompts


def _from_json(line: str, where: str) -> str:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"{where}: expected one JSON value a line ({error.msg})") from None
    if isinstance(row, dict):
        row = {key.lower(): value for key, value in row.items()}
        row = next((row[name] for name in FIELDS if name in row), None)
    if not isinstance(row, str) or not row.strip():
        raise InputError(f"{where}: expected text, or an object with text in one of {FIELDS}")
    return row
