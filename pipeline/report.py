"""What the user sees: the plan, progress bars, the final table and the summary file."""

import json
import math
import shlex
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn
from rich.table import Table

from bringup.pipeline.fit import gib, memory_per_rank, rank_bytes, writes
from bringup.pipeline.plan import Plan, Step
from bringup.pipeline.sweep import Member, Task

COLOURS = {"done": "green", "cached": "cyan", "skipped": "dim", "failed": "red", "planned": ""}
ASKED = {"CPUs": "cpus-per-task", "memory": "mem", "time": "time", "partition": "partition"}
SHOWN = ("eplb_balance", "eplb_slots_moved")  # for any stage that has them


class Display:
    """Bars on a terminal; elsewhere, a line as each stage starts and ends."""

    def __init__(self, named: bool = False) -> None:
        self.named = named  # whether there are several members to tell apart
        self.console = Console(markup=False, highlight=False, emoji=False)
        self.bars = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self.console,
            transient=True,
            refresh_per_second=4,
            disable=not self.console.is_terminal,
        )
        self._bars_of: dict[Task, dict[str, TaskID]] = {}

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)

    def start(self, task: Task, stage: str) -> None:
        if self.bars.disable:
            self.say(f"{self._label(task, stage)}: running")
        self.progress(task, stage, 0, None)

    def progress(self, task: Task, label: str, done: int, total: int | None) -> None:
        if label not in (own := self._bars_of.setdefault(task, {})):
            own[label] = self.bars.add_task(escape(self._label(task, label)), total=None)
        self.bars.update(own[label], completed=done, total=total)

    def clear(self, task: Task) -> None:
        for bar in self._bars_of.pop(task, {}).values():
            self.bars.remove_task(bar)

    def end(self, task: Task, step: Step) -> None:
        self.clear(task)
        self.say(f"{self._label(task, step.name)}: {step.status} ({_seconds(step)} s)")

    def heading(self, member: Member) -> None:
        plan, setup = member.plan, member.plan.setup
        if setup.engine.is_url:
            return self.say(f"the server at {setup.engine.url}, with the recipe of {setup.name}")
        device = plan.gpus[0].name if plan.gpus else "CPU"
        device += "" if setup.engine.is_native else f" in {setup.engine.name}"
        self.say(
            f"{setup.name}{' with RANDOM weights' * setup.random_weights}: "
            f"layers={setup.architecture.layers} quant={setup.quant.name} eplb={setup.eplb.name} "
            f"ranks={setup.ranks} on {device}, "
            f"{gib(rank_bytes(setup, plan.engine))} of weights per rank"
        )

    def detached(self, sweep: str, workdir: str) -> None:
        where = shlex.quote(f"workdir={workdir}")
        self.say(
            "The jobs go on. The same command, without detach=true, follows them and completes "
            f"the MLflow runs.\nOr replace its arguments with `status {sweep} {where}`, "
            f"or `cancel {sweep} {where}`"
        )

    def forecast(self, members: Sequence[Member], tasks: Sequence[Task]) -> None:
        asked = {} if members[0].config.cluster.is_local else ASKED
        columns = "job", "stages", "nodes", "GPUs", "members", "after", *asked
        jobs = Table(*columns, box=None, pad_edge=False)
        numbers = {task: str(index) for index, task in enumerate(tasks, 1)}
        for task in tasks:
            nodes, _, gpus = task.resources
            stages, after = (step.name for step in task.steps), map(numbers.__getitem__, task.after)
            counts = nodes, nodes * gpus, len(task.members)
            row = numbers[task], " ".join(stages), *counts, " ".join(after)
            jobs.add_row(*map(str, (*row, *(task.flags[flag] or "" for flag in asked.values()))))
        self.console.print(jobs if tasks else "no job: everything is cached")
        for member in (each for each in members if each.config.engine.is_native):
            parts = (f"{name} {gib(size)}" for name, size in memory_per_rank(member.plan).items())
            self.say(f"memory per rank{f' ({member.name})' * self.named}: {', '.join(parts)}")
        results, downloads = writes([member.plan for member in members])
        self.say(f"disk: {gib(results)} of results, and {gib(downloads)} to download")

    def results(self, members: Sequence[Member], workdir: Path) -> None:
        for member in members:
            if self.named:
                self.say(f"\n{member.name}")
            self._table(member.plan)
        self.say(f"results: {workdir}/artifacts/STAGE/KEY")

    def _label(self, task: Task, stage: str) -> str:
        if not self.named:
            return stage
        others = len(task.members) - 1
        return f"{stage} ({task.members[0].name}{f', and {others} more' * bool(others)})"

    def _table(self, plan: Plan) -> None:
        table = Table("stage", "status", "seconds", "results", "KEY", box=None, pad_edge=False)
        for step in plan.steps:
            names = [name for name in step.stage.headline if name in step.metrics] or step.metrics
            names = [*names, *(name for name in SHOWN if name in step.metrics.keys() - names)]
            results = "\n".join(f"{name} {number(step.metrics[name])}" for name in names)
            folder = step.dir.name if step.manifest else ""
            note = step.remark.partition("\n")[0]
            title = step.stage.label() or step.name
            title += "" if title.startswith(step.name) else f", not {step.name}"
            row = title, step.status, _seconds(step), note or results, folder
            table.add_row(*row, style=COLOURS[step.status])
        self.console.print(table)
        precisions = (step.manifest.precision for step in plan.steps if step.manifest)
        if used := next(filter(None, precisions), None):  # the stages share one engine
            self.say("precision: {activations} activations, {kv_cache} KV cache".format(**used))


def _seconds(step: Step) -> str:
    return f"{step.manifest.seconds:.1f}" if step.manifest else ""


def number(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def write_summary(members: Sequence[Member], file: Path | None) -> None:
    if file:
        each = {member.name: {"stages": _stages(member.plan)} for member in members}
        content = {"members": each} if len(members) > 1 else each[members[0].name]
        file.write_text(json.dumps(content, indent=2) + "\n")


def _stages(plan: Plan) -> dict[str, object]:
    return {
        step.name: {
            "status": step.status,
            "dir": str(step.dir) if step.result and step.status != "failed" else None,
            "metrics": {name: v if math.isfinite(v) else None for name, v in step.metrics.items()},
        }
        for step in plan.steps
    }
