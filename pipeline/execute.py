"""Starts a sweep's jobs, and follows their events into its members' steps."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from bringup.pipeline.cluster.backend import Backend, Ending
from bringup.pipeline.job import read_events
from bringup.pipeline.plan import Status, Step
from bringup.pipeline.report import Display
from bringup.pipeline.signals import StopRequests
from bringup.pipeline.store import locked
from bringup.pipeline.sweep import Member, Task


@dataclass
class Supervisor:
    tasks: Sequence[Task]
    backend: Backend
    display: Display
    on_change: Callable[[Member], None]  # after one of its steps has ended
    stop: StopRequests
    pause: float  # seconds between two looks
    _offsets: Counter[Task] = field(default_factory=Counter)  # in the files of events
    _latest: dict[Task, str] = field(default_factory=dict)  # the stage that each last began
    _errors: dict[Task, str] = field(default_factory=dict)

    def start(self) -> None:
        """Work that only failed members wait for is left undone."""
        if waiting := [task for task in self._wanted() if task.state == "waiting"]:
            self.backend.start(waiting)

    def run(self) -> None:
        """Until every member is over, or a stop is asked for."""
        try:
            while self._wanted() and not self.stop.asked:
                self.start()
                for task in self._running():
                    self._follow(task)
                    # An input's failure is the cause, and this job's cancellation only its effect.
                    ready = all(other.state != "running" for other in task.after)
                    if ready and (ending := self.backend.ending(task)):
                        self._close(task, ending)
                time.sleep(self.pause)
        finally:
            running = self._running()
            if not self.backend.leave(running, lambda: self.stop.urgent):
                for task in running:
                    self._close(task, Ending("interrupted", certain=True))

    def _wanted(self) -> list[Task]:
        return [
            task
            for task in self.tasks
            if task.state in ("waiting", "running") and not all(m.error for m in task.members)
        ]

    def _running(self) -> list[Task]:
        return [task for task in self.tasks if task.state == "running"]

    def _follow(self, task: Task) -> None:
        events, self._offsets[task] = read_events(task.folder, self._offsets[task])
        for event in events:
            self._handle(task, event)

    def _handle(self, task: Task, event: dict[str, Any]) -> None:
        match event["kind"]:
            case "pid" if event["restarts"]:
                self._errors.pop(task, None)
                self.display.say(f"job {task.job_id} ({task.kind}) was requeued, and resumes")
            case "start":
                self._latest[task] = event["stage"]
                self.display.start(task, event["stage"])
            case "progress":
                self.display.progress(task, event["label"], event["done"], event["total"])
            case "say":
                self.display.say(event["text"])
            case "error":
                self._errors[task] = _shorten(event["text"])
            case "end":
                self._end(task, event["stage"], event["status"])

    def _end(self, task: Task, stage: str, status: Status) -> bool:
        """Whether the stage's result is there."""
        steps = {m: step for m in task.members if (step := m.step(stage)) in m.plan.pending}
        for member, step in steps.items():
            assert step is not None
            if not (manifest := step.read()):
                return False
            step.status, step.manifest = status, manifest
            if member is task.members[0]:
                self.display.end(task, step)
            self.on_change(member)
        return True

    def _close(self, task: Task, ending: Ending) -> None:
        self._follow(task)
        # The rename is what counts: a job can die between that and its event.
        undone = [step for step in task.steps if not self._end(task, step.name, "done")]
        task.state = "failed" if undone else "done"
        self.display.clear(task)
        if undone:
            cause = ending.cause if ending.certain else self._errors.get(task, ending.cause)
            if not (ending.certain or self._offsets[task]) and task.log.exists():
                last = task.log.read_text(errors="replace").strip().splitlines()[-3:]
                cause = "\n".join(["its job failed before the stage began", *last])
            began = (step for step in undone if step.name == self._latest.get(task))
            self._fail(task, next(began, undone[0]), cause)

    def _fail(self, task: Task, step: Step, cause: str) -> None:
        assert step.result is not None
        with suppress(BlockingIOError), locked(step.result.lock, wait=False):
            step.result.discard()
        for member in task.members:
            if not member.error and (own := member.step(step.name)):
                own.status, own.note = "failed", cause
                member.error = f"{step.name} failed: {cause}\nlog: {task.log}"
                self.on_change(member)


def _shorten(error: str) -> str:
    """A rank's error can carry its whole traceback, which is in the log."""
    lines = error.strip().splitlines()
    return "\n".join(lines if len(lines) <= 4 else [lines[0], "...", lines[-1]])
