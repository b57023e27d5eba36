"""What the user sees: the plan, progress bars, the final table and the summary file."""

import json
import math
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn
from rich.table import Table

from bringup.pipeline.fit import gib, rank_bytes
from bringup.pipeline.plan import Plan, Step

COLOURS = {"done": "green", "cached": "cyan", "skipped": "dim", "failed": "red", "planned": ""}
SHOWN = ("eplb_balance", "eplb_slots_moved")  # for any stage that has them


class Display:
    """Bars on a terminal; elsewhere, a line as each stage starts and ends."""

    def __init__(self) -> None:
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
        self.tasks: dict[str, TaskID] = {}

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)

    def start(self, stage: str) -> None:
        if self.bars.disable:
            self.say(f"{stage}: running")
        self.progress(stage, 0, None)

    def progress(self, label: str, done: int, total: int | None) -> None:
        if label not in self.tasks:
            self.tasks[label] = self.bars.add_task(label, total=None)
        self.bars.update(self.tasks[label], completed=done, total=total)

    def end(self, step: Step) -> None:
        while self.tasks:
            self.bars.remove_task(self.tasks.popitem()[1])
        self.say(f"{step.name}: {step.status} ({_seconds(step)} s)")

    def heading(self, plan: Plan) -> None:
        setup = plan.setup
        device = plan.gpus[0].name if plan.gpus else "CPU"
        self.say(
            f"{setup.name}{' with RANDOM weights' * setup.random_weights}: "
            f"layers={setup.architecture.layers} quant={setup.quant.name} eplb={setup.eplb.name} "
            f"ranks={setup.ranks} on {device}, "
            f"{gib(rank_bytes(setup, plan.engine))} of weights per rank"
        )
        if plan.needs_download:
            self.say(f"to download: about {gib(plan.download_bytes)}")

    def table(self, plan: Plan, workdir: Path) -> None:
        table = Table("stage", "status", "seconds", "results", "KEY", box=None, pad_edge=False)
        for step in plan.steps:
            names = [name for name in step.stage.headline if name in step.metrics] or step.metrics
            names = [*names, *(name for name in SHOWN if name in step.metrics.keys() - names)]
            results = "\n".join(f"{name} {_number(step.metrics[name])}" for name in names)
            folder = step.dir.name if step.manifest else ""
            note = step.note.partition("\n")[0]
            title = f"{label}, not {step.name}" if (label := step.stage.label()) else step.name
            row = title, step.status, _seconds(step), note or results, folder
            table.add_row(*row, style=COLOURS[step.status])
        self.console.print(table)
        precisions = (step.manifest.precision for step in plan.steps if step.manifest)
        if used := next(filter(None, precisions), None):  # the stages share one engine
            self.say("precision: {activations} activations, {kv_cache} KV cache".format(**used))
        self.say(f"results: {workdir}/artifacts/STAGE/KEY")


def _seconds(step: Step) -> str:
    return f"{step.manifest.seconds:.1f}" if step.manifest else ""


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def write_summary(plan: Plan, file: Path) -> None:
    stages = {
        step.name: {
            "status": step.status,
            "dir": str(step.dir) if step.result and step.status != "failed" else None,
            "metrics": {name: v if math.isfinite(v) else None for name, v in step.metrics.items()},
        }
        for step in plan.steps
    }
    file.write_text(json.dumps({"stages": stages}, indent=2) + "\n")
