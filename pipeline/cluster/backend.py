"""What the launcher needs of a place to run jobs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from bringup.pipeline.sweep import Task


class Ending(NamedTuple):
    cause: str  # to give if the job has left a stage undone
    certain: bool = False  # the job's own error is then only a symptom


class Backend(Protocol):
    def start(self, waiting: Sequence[Task]) -> None:
        """Starts those that it can, and gives them a `folder` and a `job_id`. Inputs come first."""

    def ending(self, task: Task) -> Ending | None:
        """None while the job waits or runs."""

    def leave(self, running: Sequence[Task], hurry: Callable[[], bool]) -> bool:
        """The launcher is about to exit. Returns whether the jobs go on."""
