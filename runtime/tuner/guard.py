"""A `Timer` that outlives its candidates. A worker runs them, and those that fail are noted."""

import math
from dataclasses import dataclass
from typing import Any

import psutil

from bringup.kernels.search import Case, Unusable
from bringup.kernels.table import Settings
from bringup.runtime.tuner.journal import Journal
from bringup.runtime.tuner.worker import Lost, Worker


@dataclass(frozen=True)
class GuardedTimer:
    case: Case
    worker: Worker
    journal: Journal

    def prepare(self, candidates: list[Settings]) -> list[Settings]:
        hopeful = [each for each in candidates if not self.journal.why_skipped(self.case, each)]
        if len(hopeful) > 1:
            waves = math.ceil(len(hopeful) / len(psutil.Process().cpu_affinity()))
            try:
                return self.worker.ask(self.case, "prepare", hopeful, patience=waves)
            except Lost:
                pass  # the compiler crashed or hung. One at a time shows on which
        return [each for each in hopeful if self._try(each, "prepare", [each])]

    def time(self, settings: Settings, replays: int) -> float:
        return self._try(settings, "time", settings, replays) or math.inf

    def is_right(self, settings: Settings) -> bool:
        if (right := self._try(settings, "is_right", settings)) is False:
            self.journal.skip(self.case, settings, "wrong", "its output is not the reference's")
        return bool(right)

    def _try(self, settings: Settings, method: str, *args: object) -> Any:
        """None if these settings fail, or have before."""
        if not self.journal.why_skipped(self.case, settings):
            try:
                return self.worker.ask(self.case, method, *args)
            except Unusable as error:
                self.journal.skip(self.case, settings, "unusable", str(error))
            except Lost as lost:
                self.journal.skip(self.case, settings, *lost.args)
        return None
