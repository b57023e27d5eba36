"""The commands that look after a workdir: `status`, `cancel`, `artifacts` and `clear`."""

import inspect
import shutil
import time
from collections import Counter
from pathlib import Path

from rich.table import Table

from bringup.errors import InputError
from bringup.pipeline.cluster.attempt import end_attempt
from bringup.pipeline.cluster.ledger import Entry, every_entry, ledgers
from bringup.pipeline.config import Config
from bringup.pipeline.fit import gib
from bringup.pipeline.job import read_events
from bringup.pipeline.report import Display
from bringup.pipeline.store import Result, locked
from bringup.pipeline.tracking import abandon


def status(workdir: Path, sweep: str = "") -> None:
    """Each SLURM sweep's jobs by state, or one sweep's in full."""
    from bringup.pipeline.cluster.slurm import queue

    display, found = Display(), [each for each in ledgers(workdir) if sweep in ("", each.sweep)]
    if not found:
        raise InputError(f"{workdir} has no SLURM sweep {sweep}".strip())
    states = queue()
    for ledger in found:
        jobs = {e: states.get(e.job_id) or _last_state(e) for e in ledger.entries()}
        counts = ", ".join(f"{n} {state.lower()}" for state, n in Counter(jobs.values()).items())
        command = (workdir / "sweeps" / ledger.sweep / "command.txt").read_text().strip()
        display.say(f"{ledger.sweep}: {counts}\n  {command}")
        for entry, state in jobs.items() if sweep else ():
            display.say(f"  {entry.job_id:>8} {state:10} {entry.folder}")


def _last_state(entry: Entry) -> str:
    """Of a job that SLURM has forgotten."""
    kinds = [event["kind"] for event in read_events(Path(entry.folder))[0]]
    return "COMPLETED" if kinds[-1:] == ["end"] else "FAILED" if kinds else "CANCELLED"


def cancel(workdir: Path, sweep: str) -> None:
    """Jobs that another sweep waits for too are left to run."""
    from bringup.pipeline.cluster import slurm

    found = {ledger.sweep: ledger for ledger in ledgers(workdir)}
    if sweep not in found:
        raise InputError(f"{workdir} has no SLURM sweep {sweep}; `status` lists them")
    with locked(workdir / ".submit.lock"):
        states, own = slurm.queue(), found.pop(sweep)
        live = {e.job_id for e in own.entries() if slurm.is_live(states.get(e.job_id))}
        shared = live & {e.job_id for other in found.values() for e in other.wanted()}
        own.withdraw()
        end_attempt(workdir / "sweeps" / sweep)
        slurm.cancel(sorted(live - shared))
    abandon(workdir / "sweeps" / sweep)
    kept = f"; {len(shared)} go on for other sweeps" if shared else ""
    Display().say(f"cancelled {len(live - shared)} jobs{kept}")


def artifacts(workdir: Path, stage: str = "") -> None:
    table = Table("STAGE/KEY", "size", "made", box=None, pad_edge=False)
    for result in _results(workdir, stage):
        manifest = result.read()
        made = time.strftime("%F %R", time.localtime(manifest.began)) if manifest else "unfinished"
        table.add_row(f"{result.dir.parent.name}/{result.dir.name}", gib(_size(result)), made)
    Display().console.print(table)


def clear(workdir: Path, what: str) -> None:
    """`what` is STAGE, STAGE/KEY or `all`."""
    if not what or not (results := _results(workdir, "" if what == "all" else what)):
        raise InputError(f"{workdir} has no artifact {what!r}; `artifacts` lists them")
    if entries := every_entry(workdir):
        from bringup.pipeline.cluster.slurm import is_live, queue

        states = queue()
        if live := [entry for entry in entries if is_live(states.get(entry.job_id))]:
            raise InputError(f"sweep {live[0].owner} has jobs in the queue; wait, or cancel it")
    freed = sum(map(_size, results))
    for result in results:
        try:
            with locked(result.lock, wait=False):
                for folder in filter(Path.exists, (result.dir, result.scratch)):
                    shutil.rmtree(folder)
        except BlockingIOError:
            raise InputError(f"a job is making {result.dir}") from None
    Display().say(f"deleted {len(results)} artifacts, {gib(freed)}")


def _results(workdir: Path, what: str) -> list[Result]:
    folders = (path for path in workdir.glob("artifacts/*/*") if path.is_dir())
    dirs = {path.with_name(path.name.strip(".").removesuffix(".partial")) for path in folders}
    names = {path: ("", path.parent.name, f"{path.parent.name}/{path.name}") for path in dirs}
    return [Result(path) for path in sorted(dirs) if what in names[path]]


def _size(result: Result) -> int:
    files = (*result.dir.rglob("*"), *result.scratch.rglob("*"))
    return sum(file.stat().st_size for file in files if file.is_file())


COMMANDS = {command.__name__: command for command in (status, cancel, artifacts, clear)}


def run(name: str, *arguments: str) -> None:
    workdir, words = Config.workdir, []
    for argument in arguments:
        if argument.startswith("workdir="):
            workdir = argument.removeprefix("workdir=").strip("'\"")
        else:
            words.append(argument)
    try:
        bound = inspect.signature(COMMANDS[name]).bind(Path(workdir).expanduser().resolve(), *words)
    except TypeError:
        usage = "status [SWEEP] | cancel SWEEP | artifacts [STAGE] | clear STAGE[/KEY] | clear all"
        raise InputError(f"usage: {usage}, each with an optional workdir=DIR") from None
    COMMANDS[name](*bound.args)
