"""One launch: check every member, download, run, report."""

import shlex
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path

from bringup.errors import InputError
from bringup.pipeline.cluster.attempt import Attempt, end_attempt
from bringup.pipeline.cluster.backend import Backend
from bringup.pipeline.cluster.ledger import Ledger
from bringup.pipeline.code import import_from
from bringup.pipeline.config import MANNER, Config
from bringup.pipeline.execute import Supervisor
from bringup.pipeline.fit import disk_misfit, misfit
from bringup.pipeline.plan import make_plan
from bringup.pipeline.redaction import redact
from bringup.pipeline.report import Display, write_summary
from bringup.pipeline.signals import StopRequests
from bringup.pipeline.source import download
from bringup.pipeline.store import Store, digest, writing
from bringup.pipeline.sweep import Member, Task, tasks_of
from bringup.pipeline.tracking import Tracker

SHARED = (*MANNER, "workdir", "cluster.name", "cluster.max_jobs")


class LaunchError(Exception):
    pass


@contextmanager
def naming(member: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{member}: {error}" if member else str(error)) from None


def launch(configs: Mapping[str, Config], arguments: Sequence[str]) -> None:
    """`configs` are by member name."""
    first, display = _shared_settings(configs), Display(named=len(configs) > 1)
    workdir = Path(first.workdir).expanduser().resolve()
    if set(str(workdir)) & set("%?"):  # SLURM's log names and MLflow's URI give them a meaning
        raise InputError(f"the path of workdir must have no % or ?: {workdir}")
    summary = Path(first.summary).expanduser() if first.summary else None
    if summary and summary.is_dir():
        raise InputError(f"summary={first.summary} is a folder; name a file")
    run_name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    folder = workdir / "sweeps" / digest([each.experiment() for each in configs.values()])[:8]
    if attempt := None if first.dry_run else Attempt.read(folder):
        attempt.switch_code(workdir, arguments)
        configs = {name: attempt.unforced(config) for name, config in configs.items()}
        run_name = attempt.name
    members, problem = _plan(configs, workdir, run_name)
    if summary:
        summary.parent.mkdir(parents=True, exist_ok=True)
    for member in members:
        display.heading(member)
    if first.dry_run:
        write_summary(members, summary)
        display.results(members, workdir)
        display.forecast(members, tasks_of(members))
        if problem:
            display.say(f"The run would be refused: {problem}")
        return
    if _download(members):  # now by revision, and with the files audited
        members, _ = _plan(configs, workdir, run_name)
    with writing(workdir):
        folder.mkdir(parents=True, exist_ok=True)
        if attempt:
            attempt.restore(members, folder)
        elif not first.cluster.is_local:
            Attempt.of(run_name, members).save(folder)
        (folder / "command.txt").write_text(shlex.join(map(redact, arguments)) + "\n")
        try:
            _run(members, folder, workdir / "logs" / run_name, display)
        finally:
            with writing(summary):
                write_summary(members, summary)


def _shared_settings(configs: Mapping[str, Config]) -> Config:
    first = next(iter(configs.values()))
    for key in SHARED:
        if any(attrgetter(key)(config) != attrgetter(key)(first) for config in configs.values()):
            raise InputError(f"{key} must be the same for every member of a sweep")
    if len(configs) > 1 and any("serve" in config.stages for config in configs.values()):
        raise InputError("serve never ends, so it cannot be part of a sweep")
    if not 0 <= first.baseline < len(configs):
        raise InputError(f"baseline={first.baseline} must be from 0 to {len(configs) - 1}")
    if not first.cluster.is_local and not first.dry_run:
        from bringup.pipeline.cluster.slurm import require_slurm

        require_slurm()
    return first


def _plan(
    configs: Mapping[str, Config], workdir: Path, run_name: str
) -> tuple[list[Member], str | None]:
    """Only a dry run goes on with a problem."""
    dry_run = any(config.dry_run for config in configs.values())
    store, members, problems = Store(workdir, read_only=dry_run), [], []
    for name, config in configs.items():
        with naming(name):
            members.append(Member(name, config, plan := make_plan(config, store, run_name)))
        if problem := misfit(plan):
            problems.append(f"{name}: {problem}" if name else problem)
    problem = next(iter(problems), None) or disk_misfit([m.plan for m in members], workdir)
    if problem and not dry_run:
        raise InputError(problem)
    return members, problem


def _download(members: Sequence[Member]) -> bool:
    """Whether there was a checkpoint to fetch."""
    steps = {step.key: (step, m.plan.setup) for m in members for step in m.plan.pending}
    for step, setup in steps.values():
        step.stage.fetch(setup)
    models = {digest(m.config.model): m.config.model for m in members if m.plan.needs_download}
    for model in models.values():
        download(model)
    return bool(models)


def _run(members: Sequence[Member], folder: Path, logs: Path, display: Display) -> None:
    config, workdir, tasks = members[0].config, folder.parents[1], tasks_of(members)
    tracker, stop = Tracker(members, folder, display.say), StopRequests()
    backend, pause = _backend(config, tasks, folder, logs)
    supervisor = Supervisor(tasks, backend, display, tracker.update, stop, pause)
    supervisor.start()  # first, so that no job waits for MLflow
    if not config.cluster.is_local:
        display.say(f"sweep {folder.name}: {len(tasks)} jobs are in the queue")
    tracker.open()
    if config.detach and tasks:
        return display.detached(folder.name, config.workdir)
    with display.bars:
        supervisor.run()
    if not config.cluster.is_local and not all(member.is_over for member in members):
        display.detached(folder.name, config.workdir)
        raise KeyboardInterrupt
    for member in members:
        member.error = member.error or member.failed_verdict
    interrupted = stop.asked and any(m.error or m.plan.pending for m in members)
    display.results(members, workdir)
    tracker.close(interrupted)
    end_attempt(folder)
    if left := [task.job_id for task in tasks if task.state == "running"]:
        display.say(
            f"Only failed members needed jobs {', '.join(left)}. Any that can will run, for the "
            f"cache; `cancel {folder.name}` stops them"
        )
    if interrupted:
        raise KeyboardInterrupt
    if errors := [f"{m.name}: {m.error}" if m.name else m.error for m in members if m.error]:
        raise LaunchError("\n".join(errors))


def _backend(
    config: Config, tasks: Sequence[Task], folder: Path, logs: Path
) -> tuple[Backend, float]:
    """With the seconds between two looks at its jobs."""
    from bringup.pipeline.cluster.local import Local
    from bringup.pipeline.cluster.slurm import Slurm

    workdir = folder.parents[1]
    if tasks:
        tasks[0].plan.code.save()
    if not config.cluster.is_local:
        return Slurm(workdir, logs, Ledger(folder), config.cluster), 1.0
    if tasks:
        import_from(tasks[0].plan.code.folder)
    return Local(workdir, logs), 0.05
