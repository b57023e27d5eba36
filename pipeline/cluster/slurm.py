"""Jobs on SLURM. All are submitted at once, and need no launcher after that."""

import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from bringup.errors import InputError
from bringup.pipeline.cluster.backend import Ending
from bringup.pipeline.cluster.ledger import Entry, Ledger, every_entry
from bringup.pipeline.cluster.settings import Cluster
from bringup.pipeline.store import locked
from bringup.pipeline.sweep import Task

PREFIX = "bringup-"  # of job names
LOST = Ending("its job ended early; it may have run out of memory or time, or been cancelled")
ENDINGS = {
    "COMPLETED": LOST,
    "FAILED": Ending("its process was killed or crashed; the node may be out of memory"),
    "CANCELLED": Ending("its job was cancelled", certain=True),
    "TIMEOUT": Ending("its job reached its time limit; raise cluster.timeout_minutes", True),
    "DEADLINE": Ending("its job reached its deadline", certain=True),
    "OUT_OF_MEMORY": Ending("its job ran out of memory; raise cluster.memory_gib_per_rank", True),
    "NODE_FAIL": Ending("its node failed", certain=True),
    "BOOT_FAIL": Ending("its node failed to boot", certain=True),
    "PREEMPTED": Ending("its job was preempted, and the cluster did not requeue it", certain=True),
}
STALE_SECONDS = 60  # for which NFS may hide another node's new files


def require_slurm() -> None:
    for command in "sbatch", "srun", "squeue":
        if not shutil.which(command):
            raise InputError(f"cluster=slurm needs {command}, which is not on the PATH")


def queue() -> dict[str, str]:
    """Our jobs' states by id. Unlike `sacct`, this is on every cluster, but it forgets old jobs."""
    rows = _ask("squeue", "--me", "--noheader", "--all", "--states=all", "--format=%i %T %j")
    jobs = (row.split(maxsplit=2) for row in rows.splitlines())
    return {job[0]: job[1] for job in jobs if job[-1].startswith(PREFIX)}


def is_live(state: str | None) -> bool:
    return state is not None and state not in ENDINGS


def cancel(job_ids: Sequence[str]) -> None:
    if job_ids:
        _ask("scancel", *job_ids)


def _ask(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        raise InputError(f"{command[0]} did not answer") from None
    if done.returncode:
        raise InputError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


class Slurm:
    def __init__(self, workdir: Path, logs: Path, ledger: Ledger, cluster: Cluster) -> None:
        self._workdir, self._logs, self._ledger, self._cluster = workdir, logs, ledger, cluster
        self._states: dict[str, str] = {}
        self._asked_at = 0.0
        self._completed_at: dict[Task, float] = {}

    def start(self, waiting: Sequence[Task]) -> None:
        """A job that is already in the queue, for this sweep or another, is followed instead.

        So is one of this attempt that has ended, since no launcher has yet told of its failure.
        """
        with locked(self._workdir / ".submit.lock"):
            self._states, entries = queue(), every_entry(self._workdir)
            live = {e.task: e for e in entries if is_live(self._states.get(e.job_id))}
            live |= {e.task: e for e in self._ledger.entries() if e.attempt == self._logs.name}
            for number, task in enumerate(waiting):
                entry = live.get(task.name) or self._submit(task, number % self._cluster.max_jobs)
                self._ledger.add(entry._replace(attempt=self._logs.name))
                task.started(Path(entry.folder), entry.job_id)
        self._asked_at = time.monotonic()

    def ending(self, task: Task) -> Ending | None:
        if (now := time.monotonic()) > self._asked_at + self._cluster.poll_seconds:
            self._asked_at = now
            with suppress(InputError):  # a controller that restarts loses no job
                self._states = queue()
        if is_live(state := self._states.get(task.job_id)):
            return None
        unseen = state == "COMPLETED" and task.state == "running" and not task.is_made()
        if unseen and now < self._completed_at.setdefault(task, now) + STALE_SECONDS:
            return None
        return ENDINGS.get(state or "", LOST)

    def leave(self, running: Sequence[Task], hurry: Callable[[], bool]) -> bool:
        return True

    def _submit(self, task: Task, lane: int) -> Entry:
        job, cluster = task.job(self._logs), task.cluster
        cpus = task.flags["cpus-per-task"]  # srun does not inherit it
        executor = submitit.SlurmExecutor(job.folder, python=cluster.python)
        executor.update_parameters(
            job_name=f"{PREFIX}{self._ledger.sweep}-{lane}",
            setup=[*cluster.setup, *_exports(task.plan.code.folder)],
            srun_args=[
                "--kill-on-bad-exit=1",
                *[f"--cpus-per-task={cpus}"] * bool(cpus),
                *cluster.srun,
            ],
            stderr_to_stdout=True,
            nodes=task.resources.nodes,
            ntasks_per_node=1,
            additional_parameters=_flags(task),
        )
        try:
            job_id = executor.submit(job).job_id
        except FailedJobError as error:
            raise InputError(
                f"sbatch refused the {task.kind} job: {str(error).strip()}\n"
                f"Any earlier jobs of sweep {self._ledger.sweep} stay in the queue"
            ) from None
        self._states[job_id] = "PENDING"
        return Entry(task.name, job_id, str(job.folder), self._ledger.sweep, self._logs.name)


def _exports(code: Path) -> list[str]:
    return [
        f"export PYTHONPATH={shlex.quote(str(code))}${{PYTHONPATH:+:$PYTHONPATH}} PYTHONSAFEPATH=1",
        "export HF_HUB_OFFLINE=1",  # the launcher has downloaded everything
    ]


def _flags(task: Task) -> dict[str, Any]:
    # Jobs of one name run one at a time, so a sweep's few names are its cap.
    after = [f"afterok:{other.job_id}" for other in task.after]
    flags = {
        "dependency": ",".join([*after, "singleton"]),
        "kill-on-invalid-dep": "yes",
        "requeue": True,
        "signal": "URG@1",  # a no-op, in place of the signal on which submitit would requeue
        "comment": task.name,
    }
    return {name: v for name, v in (flags | task.flags).items() if v is not None and v is not False}
