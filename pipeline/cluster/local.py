"""Jobs on this machine. They never share a GPU, and never outlive their launcher."""

import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import submitit

from bringup.pipeline.cluster.backend import Ending
from bringup.pipeline.job import GRACE_SECONDS, is_alive, read_events
from bringup.pipeline.store import locked
from bringup.pipeline.sweep import Task

NEVER = 10**7  # minutes; submitit's default is 2


class _Running(NamedTuple):
    job: submitit.Job[None]
    controller: psutil.Process
    gpu_locks: ExitStack
    deadline: float


class Local:
    def __init__(self, workdir: Path, logs: Path) -> None:
        self._locks, self._logs = workdir / "gpus" / socket.gethostname(), logs
        self._running: dict[Task, _Running] = {}

    def start(self, waiting: Sequence[Task]) -> None:
        for task in waiting:
            if all(other.state == "done" for other in task.after):
                with ExitStack() as locks:
                    if (devices := self._claim(task, locks)) is not None:
                        self._running[task] = self._submit(task, devices, locks.pop_all())

    def ending(self, task: Task) -> Ending | None:
        running = self._running[task]
        if running.job.done():
            ending = Ending("its process was killed or crashed; the machine may be out of memory")
        elif time.monotonic() > running.deadline:
            minutes = task.cluster.timeout_minutes
            ending = Ending(f"timed out at cluster.timeout_minutes={minutes}", certain=True)
        else:
            return None
        self.leave([task], lambda: False)
        return ending

    def leave(self, running: Sequence[Task], hurry: Callable[[], bool]) -> bool:
        for task in running:
            stopping = self._running.pop(task)
            with stopping.gpu_locks:
                _stop(stopping.controller, task, hurry)
        return False

    def _claim(self, task: Task, locks: ExitStack) -> list[str] | None:
        """The ids of free GPUs, locked against every launcher on this workdir."""
        plan, count = task.plan, task.resources.gpus
        # A job on the cores takes them all, so a second would spoil its timings.
        if not count:
            return None if any(not other.resources.gpus for other in self._running) else []
        free = []
        for gpu in plan.gpus:
            with suppress(BlockingIOError):
                locks.enter_context(locked(self._locks / gpu.id.replace("/", "-"), wait=False))
                free.append(gpu.id)
            if len(free) == count and not task.spreads:
                break
        return free if len(free) >= count else None

    def _submit(self, task: Task, devices: list[str], locks: ExitStack) -> _Running:
        job = replace(task.job(self._logs), launcher_pid=os.getpid(), devices=",".join(devices))
        executor = submitit.LocalExecutor(job.folder)
        executor.update_parameters(timeout_min=NEVER, stderr_to_stdout=True)
        # Children inherit the mask. On Ctrl-C, submitit's controller would kill the job in 1 s.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            submitted = executor.submit(job)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        task.started(job.folder, submitted.job_id)
        deadline = time.monotonic() + 60 * (task.cluster.timeout_minutes or NEVER)
        return _Running(submitted, psutil.Process(int(submitted.job_id)), locks, deadline)


def _stop(controller: psutil.Process, task: Task, hurry: Callable[[], bool]) -> None:
    family = []
    with suppress(psutil.NoSuchProcess):
        controller.suspend()  # so that it starts nothing more
        family = [controller, *controller.children(recursive=True)]
        controller.kill()
    for event in read_events(task.folder)[0][:1]:  # the first has its process id
        with suppress(psutil.NoSuchProcess):
            (worker := psutil.Process(event["pid"])).send_signal(signal.SIGINT)
            _wait([worker], hurry)
        with suppress(ProcessLookupError):  # orphans are no one's children, but keep the group
            os.killpg(event["pid"], signal.SIGKILL)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    _wait(family)  # until they let go of their locks and GPUs


def _wait(processes: list[psutil.Process], give_up: Callable[[], bool] = lambda: False) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    while any(map(is_alive, processes)) and time.monotonic() < deadline and not give_up():
        time.sleep(0.05)
