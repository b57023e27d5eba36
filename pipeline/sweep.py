"""The members of a launch, and the jobs that they need. A single run is a sweep of one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from bringup.pipeline.cluster.settings import Cluster, Resources
from bringup.pipeline.config import Config
from bringup.pipeline.job import Job
from bringup.pipeline.plan import Plan, Step
from bringup.pipeline.store import digest


@dataclass(eq=False)
class Member:
    name: str  # the overrides that set it apart; empty in a single run
    config: Config
    plan: Plan
    tasks: list["Task"] = field(default_factory=list)
    error: str | None = None

    @property
    def title(self) -> str:
        config = self.config
        parts = config.model.name, config.quant.name, config.eplb.name, f"ep{config.ranks}"
        own = "-".join(parts if config.engine.is_native else (config.engine.name, *parts))
        return self.name or (str(config.engine.url) if config.engine.is_url else own)

    @property
    def is_over(self) -> bool:
        return self.error is not None or not self.plan.pending

    @property
    def failed_verdict(self) -> str | None:
        for step in self.plan.steps:
            if step.conclusion and step.conclusion.fails_run:
                return f"{step.name} says {step.conclusion.text}\nresults: {step.dir}"
        return None

    def step(self, name: str) -> Step | None:
        return next((step for step in self.plan.steps if step.name == name), None)


@dataclass(eq=False)
class Task:
    """One job: a stage, or all those of an engine. Members whose keys agree share it."""

    name: str
    kind: str  # the stage's name, or "engine"
    steps: list[Step]  # of the first member
    after: list["Task"]
    members: list[Member]
    state: Literal["waiting", "running", "done", "failed"] = "waiting"
    folder: Path = Path()
    job_id: str = ""

    @property
    def plan(self) -> Plan:
        return self.members[0].plan

    @property
    def cluster(self) -> Cluster:
        return self.members[0].config.cluster

    @property
    def resources(self) -> Resources:
        engine, needs = self.plan.engine, self.steps[0].stage.needs
        on_gpu = needs != "cpu" and engine.device == "cuda"
        has_ranks = needs == "engine" and not self.plan.setup.engine.is_url
        nodes, ranks = (engine.nodes, engine.ranks_per_node) if has_ranks else (1, 1)
        return Resources(nodes, ranks, on_gpu * (1 if engine.share_gpu else ranks))

    @property
    def spreads(self) -> bool:
        """Whether it ends sooner with more GPUs than its resources ask for."""
        return self.kind == "tune"

    @property
    def flags(self) -> dict[str, Any]:
        return self.cluster.flags(self.kind, self.resources)

    @property
    def log(self) -> Path:
        return self.folder / f"{self.job_id}_0_log.out"

    def job(self, logs: Path) -> Job:
        # Private, since a batch script has the set-up lines as they are.
        (folder := logs / self.name).mkdir(0o700, parents=True, exist_ok=True)
        return Job(self.steps, self.plan.setup, self.plan.engine, folder)

    def started(self, folder: Path, job_id: str) -> None:
        self.state, self.folder, self.job_id = "running", folder, job_id

    def is_made(self) -> bool:
        return all(step.read() for step in self.steps)


def tasks_of(members: Sequence[Member]) -> list[Task]:
    """Inputs first. Also tells each member its own."""
    tasks: dict[str, Task] = {}
    for member in members:
        steps, made_by = member.plan.steps, dict[str, Task]()
        on_engine = [step for step in steps if step.key and step.stage.needs == "engine"]
        for step in member.plan.pending:
            if step.name in made_by:
                continue
            # Cached steps count in the name, so that a job keeps it as its stages finish.
            group, kind = (on_engine, "engine") if step in on_engine else ([step], step.name)
            name = f"{kind}-{digest([each.key for each in group])[:12]}"
            if name not in tasks:
                pending = [each for each in group if each.status == "planned"]
                inputs = (made_by.get(other.name) for each in pending for other in each.inputs)
                tasks[name] = Task(name, kind, pending, [*dict.fromkeys(filter(None, inputs))], [])
            tasks[name].members.append(member)
            member.tasks.append(tasks[name])
            made_by |= dict.fromkeys((each.name for each in group), tasks[name])
    return list(tasks.values())
