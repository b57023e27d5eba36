"""The schema of `conf/cluster`, and what a job asks a cluster for."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bringup.errors import InputError
from bringup.pipeline.machine import Gpu

PLACING_FLAGS = ("partition", "constraint", "gres", "nodelist")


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
