"""What tuning has found so far, a line at a time, so that a killed search goes on from there."""

import json
import threading
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import TypeAdapter, ValidationError

from bringup.kernels.search import Case, Outcome
from bringup.kernels.table import Settings

VERSION = 1
Kind = Literal["unusable", "wrong", "fault", "hang"]


class Found(NamedTuple):
    key: str
    tokens: int
    settings: Settings
    default_us: float | None
    tuned_us: float
    refined: bool  # by the second pass


class Skipped(NamedTuple):
    key: str
    tokens: int
    settings: Settings
    kind: Kind
    cause: str


_LINE: TypeAdapter[Found | Skipped] = TypeAdapter(Found | Skipped)


class Journal:
    """One from another GPU or Triton is dropped, and so is all from a damaged line on."""

    def __init__(self, path: Path, gpu: str, triton: str) -> None:
        self.found: dict[tuple[str, int], Found] = {}
        self.skipped: list[Skipped] = []
        self._path, self._lock = path, threading.Lock()
        header = f"{json.dumps({'version': VERSION, 'gpu': gpu, 'triton': triton})}\n".encode()
        with path.open("a+b") as file:
            file.seek(0)
            if file.readline() != header:
                file.truncate(0)
                file.write(header)
                return
            whole = file.tell()
            with suppress(ValidationError):
                while (line := file.readline()).endswith(b"\n"):
                    self._note(_LINE.validate_json(line))
                    whole = file.tell()
            file.truncate(whole)

    def add_outcome(self, case: Case, outcome: Outcome, refined: bool) -> None:
        self._add(Found(case.key, case.tokens, *outcome, refined))

    def skip(self, case: Case, settings: Settings, kind: Kind, cause: str) -> None:
        brief = cause if len(cause) <= 400 else f"{cause[:200]} ... {cause[-200:]}"
        self._add(Skipped(case.key, case.tokens, settings, kind, brief))

    def why_skipped(self, case: Case, settings: Settings) -> Skipped | None:
        """A failure holds for all the op's token counts, since each could cost a process.

        A wrong output, or a default that is unusable, costs none and holds only for its own.
        """
        own_only = ("wrong", "unusable") if settings == case.default else ("wrong",)
        for each in self.skipped:
            applies = each.tokens == case.tokens or each.kind not in own_only
            if (each.key, each.settings) == (case.key, settings) and applies:
                return each
        return None

    def hints(self, case: Case, most: int) -> list[Settings]:
        """What won at the op's nearest token counts."""
        with self._lock:
            own = [each for each in self.found.values() if each.key == case.key]
        own.sort(key=lambda each: max(each.tokens / case.tokens, case.tokens / each.tokens))
        return [each.settings for each in own[:most]]

    def _add(self, entry: Found | Skipped) -> None:
        with self._lock, self._path.open("a") as file:
            file.write(json.dumps(entry._asdict()) + "\n")
            self._note(entry)

    def _note(self, entry: Found | Skipped) -> None:
        if isinstance(entry, Found):
            self.found[entry.key, entry.tokens] = entry
        else:
            self.skipped.append(entry)
