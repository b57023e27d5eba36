"""The schema of `conf/cluster`, and what a job asks a cluster for."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bringup.errors import InputError
from bringup.pipeline.machine import Gpu
from bringup.pipeline.redaction import MASK

OWN_FLAGS = ("job-name", "dependency", "nodes", "ntasks", "ntasks-per-node", "output", "error")
PLACING_FLAGS = ("partition", "constraint", "gres", "nodelist")
OF_A_SITE = ("partition", "account", "qos", "constraint", "setup", "srun", "sbatch", "jobs")


class Resources(NamedTuple):
    nodes: int
    ranks: int  # on each node
    gpus: int  # on each node


@dataclass(frozen=True)
class Cluster:
    name: str = "local"  # or "slurm", which alone reads the settings after the next
    timeout_minutes: int | None = None  # of each job
    max_jobs: int = 8  # of a sweep that run at once
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gpu_type: str | None = None  # SLURM's name for it
    gpu_memory_gib: float = 140.4  # an H200's
    ranks_per_node: int = 8  # at most
    cpus_per_rank: int = 8
    memory_gib_per_rank: int = 64
    setup: list[str] = field(default_factory=list)  # shell lines that run before each job
    python: str | None = None  # a shell command; by default, the launcher's interpreter
    srun: list[str] = field(default_factory=list)  # more arguments
    sbatch: dict[str, Any] = field(default_factory=dict)  # more flags
    jobs: dict[str, Any] = field(default_factory=dict)  # flags for one stage's jobs, or "engine"
    poll_seconds: float = 10.0

    @property
    def is_local(self) -> bool:
        return self.name == "local"

    def nodes_for(self, ranks: int) -> int:
        nodes = 1 if self.is_local else -(-ranks // self.ranks_per_node)
        if ranks % nodes:
            raise InputError(
                f"ranks={ranks} do not divide evenly among {nodes} nodes of "
                f"cluster.ranks_per_node={self.ranks_per_node}"
            )
        return nodes

    def flags(self, kind: str, resources: Resources) -> dict[str, Any]:
        """What a job asks `sbatch` for."""
        _, ranks, gpus = resources
        flags = {
            "time": self.timeout_minutes,
            "partition": self.partition,
            "account": self.account,
            "qos": self.qos,
            "constraint": self.constraint,
            "cpus-per-task": ranks * self.cpus_per_rank,
            "mem": f"{ranks * self.memory_gib_per_rank}G",
            "gres": ":".join(filter(None, ("gpu", self.gpu_type, str(gpus)))) if gpus else None,
        }
        for more in self.sbatch, self.jobs.get(kind, {}):
            flags |= {name.replace("_", "-"): value for name, value in more.items()}
        return flags

    def check(self) -> None:
        if self.is_local and (given := [name for name in OF_A_SITE if getattr(self, name)]):
            raise InputError(
                f"cluster.{given[0]} needs cluster=slurm, or `defaults: [slurm]` in a site's file"
            )
        if not self.is_local and self.timeout_minutes is None:
            raise InputError("cluster.timeout_minutes must be set on SLURM")
        if any(f"={MASK}" in line for line in self.setup):
            raise InputError(f"cluster.setup has a secret that was masked as {MASK}; fill it in")
        for flags in self.sbatch, *self.jobs.values():
            if not isinstance(flags, dict):
                raise InputError("each of cluster.jobs must map sbatch's flags to their values")
            if ours := {name.replace("_", "-") for name in flags} & set(OWN_FLAGS):
                raise InputError(f"sbatch's --{min(ours)} is set by bringup, and cannot be changed")
            if not isinstance(flags.get("time", ""), str):  # YAML reads 2:00:00 as 7200
                raise InputError('put sbatch\'s time in quotes, as in "2:00:00" or "30"')

    def declared_gpus(self, count: int) -> list[Gpu]:
        """A login node cannot look at the compute nodes."""
        name = self.gpu_type or f"{self.gpu_memory_gib:g} GiB GPU"
        return [Gpu(name, int(self.gpu_memory_gib * 2**30), driver="")] * count

    def hardware(self) -> list[object]:
        """All that decides which machines and software a job gets."""
        where = self.partition, self.constraint, self.gpu_type, self.gpu_memory_gib
        size = self.ranks_per_node, self.cpus_per_rank
        flags = self.sbatch, *self.jobs.values()
        more = [each[name] for each in flags for name in PLACING_FLAGS if name in each]
        return [*where, *more, *size, self.setup, self.python, self.srun]
