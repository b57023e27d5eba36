"""Runs a plan's pending steps as submitit jobs, one after another, and always stops them."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import psutil
import submitit

import bringup
from bringup.pipeline.job import GRACE_SECONDS, Job, is_alive
from bringup.pipeline.plan import Plan, Step
from bringup.pipeline.report import Display
from bringup.pipeline.signals import StopRequests
from bringup.pipeline.store import locked

NEVER = 10**7  # minutes; submitit's default is 2


class StageError(Exception):
    pass


@dataclass(frozen=True)
class Supervision:
    display: Display
    on_end: Callable[[Step], None]
    stop: StopRequests
    timeout_minutes: int | None  # of each job


def execute(plan: Plan, logs: Path, supervision: Supervision) -> None:
    """Raises `StageError` if a step fails, and `KeyboardInterrupt` if it was asked to stop."""
    _share_checkout()
    for needs, group in groupby(plan.pending, lambda step: step.stage.needs):
        if supervision.stop.asked:
            raise KeyboardInterrupt
        steps = list(group)
        folder = logs / "+".join(step.name for step in steps)
        folder.mkdir(parents=True)
        on_gpu = needs != "cpu" and plan.setup.device == "cuda"
        devices = os.environ.get("CUDA_VISIBLE_DEVICES") if on_gpu else ""
        job = Job(steps, plan.setup, plan.engine, folder / "events.jsonl", os.getpid(), devices)
        Supervisor(job, supervision).run()


def _share_checkout() -> None:
    """Jobs must import what we did, from a checkout that is not installed too."""
    root = str(Path(bringup.__file__).parent.parent)
    if root == sys.path[0]:
        paths = filter(None, [root, os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)


class Supervisor:
    """Follows one job's events into its steps."""

    def __init__(self, job: Job, supervision: Supervision) -> None:
        self.job, self.timeout_minutes = job, supervision.timeout_minutes
        self.display, self.on_end, self.stop = (
            supervision.display,
            supervision.on_end,
            supervision.stop,
        )
        self.worker: psutil.Process | None = None
        self.error = "its process was killed or crashed; the machine may be out of memory"
        self.offset = 0  # in the file of events

    def run(self) -> None:
        self.job.events.touch()
        deadline = time.monotonic() + 60 * (self.timeout_minutes or NEVER)
        submitted = self._submit()
        controller = psutil.Process(int(submitted.job_id))
        try:
            while not submitted.done() and not self.stop.asked:
                self._read_events()
                if time.monotonic() > deadline:
                    self.error = f"timed out at cluster.timeout_minutes={self.timeout_minutes}"
                    break
                time.sleep(0.05)
        finally:
            self._stop(controller)
        # The rename is what counts: a job can die between that and its event.
        for step in self.job.steps:
            if step.status == "planned" and not self._end(step, "done"):
                if self.stop.asked:
                    self._fail(step, "interrupted")
                    raise KeyboardInterrupt
                self._fail(step, self.error)
                raise StageError(f"{step.name} failed: {step.note}\nlog: {submitted.paths.stdout}")

    def _submit(self) -> submitit.Job[None]:
        executor = submitit.LocalExecutor(self.job.events.parent)
        executor.update_parameters(timeout_min=NEVER, stderr_to_stdout=True)
        # Children inherit the mask. On Ctrl-C, submitit's controller would kill the job in 1 s.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            return executor.submit(self.job)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _read_events(self) -> None:
        with self.job.events.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if line.endswith(b"\n"):
                    self.offset += len(line)
                    self._handle(json.loads(line))

    def _handle(self, event: dict[str, Any]) -> None:
        match event["kind"]:
            case "pid":
                with suppress(psutil.NoSuchProcess):
                    self.worker = psutil.Process(event["pid"])
            case "start":
                self.display.start(event["stage"])
            case "progress":
                self.display.progress(event["label"], event["done"], event["total"])
            case "say":
                self.display.say(event["text"])
            case "error":
                self.error = _shorten(event["text"])
            case "end":
                step = next(step for step in self.job.steps if step.name == event["stage"])
                self._end(step, event["status"])

    def _end(self, step: Step, status: Any) -> bool:
        step.manifest = step.result.read() if step.result else None
        if step.manifest:
            step.status = status
            self.display.end(step)
            self.on_end(step)
        return step.manifest is not None

    def _fail(self, step: Step, cause: str) -> None:
        step.status, step.note = "failed", cause
        assert step.result is not None
        with suppress(BlockingIOError), locked(step.result.lock, wait=False):
            step.result.discard()
        self.on_end(step)

    def _stop(self, controller: psutil.Process) -> None:
        self._read_events()
        family = []
        with suppress(psutil.NoSuchProcess):
            controller.suspend()  # so that it starts nothing more
            family = [controller, *controller.children(recursive=True)]
            controller.kill()
        if self.worker:
            with suppress(psutil.NoSuchProcess):
                self.worker.send_signal(signal.SIGINT)
                _wait([self.worker], lambda: self.stop.urgent)
            with suppress(ProcessLookupError):  # orphans are no one's children, but keep the group
                os.killpg(self.worker.pid, signal.SIGKILL)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        _wait(family)  # until they let go of their locks and GPUs
        self._read_events()


def _wait(processes: list[psutil.Process], give_up: Callable[[], bool] = lambda: False) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    while any(map(is_alive, processes)) and time.monotonic() < deadline and not give_up():
        time.sleep(0.05)


def _shorten(error: str) -> str:
    """A rank's error can carry its whole traceback, which is in the log."""
    lines = error.strip().splitlines()
    return "\n".join(lines if len(lines) <= 4 else [lines[0], "...", lines[-1]])
