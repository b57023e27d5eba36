"""The typed schema of the whole config, and the checks that types cannot express."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, make_dataclass
from functools import cache
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException

from bringup.errors import InputError, require_at_least, require_choice
from bringup.pipeline.cluster.settings import Cluster
from bringup.pipeline.engines.settings import EngineSettings
from bringup.pipeline.setup import Eplb, Quant
from bringup.pipeline.stage import Stage, stage_types

MAX_ROUTING_SKEW = 2  # by then, a tenth of the experts take most of the load


@dataclass(frozen=True)
class Model:
    name: str = "custom"
    path: str | None = None  # a folder or a hub id
    revision: str = "main"
    weights: str = "checkpoint"  # or "random"
    seed: int = 0  # of random weights
    routing_skew: float = 0.0  # above 0, random weights route unevenly
    layers: int | None = None  # keeps only the first ones
    config: dict[str, Any] = field(default_factory=dict)  # stands in for an absent config.json

    def check(self) -> None:
        require_choice("model.weights", self.weights, "checkpoint", "random")
        skew = f"model.routing_skew={self.routing_skew:g}"
        if not 0 <= self.routing_skew <= MAX_ROUTING_SKEW:
            raise InputError(f"{skew} must be from 0 to {MAX_ROUTING_SKEW}")
        if self.routing_skew and self.weights != "random":
            raise InputError(f"{skew} needs model.weights=random: a checkpoint has its own routing")


MANNER = ("dry_run", "detach", "force", "baseline", "summary")  # how to launch, and not what


@dataclass(frozen=True)
class Config:
    """The schema adds a section for each stage to these."""

    stages: list[str] = field(default_factory=list)
    ranks: int = 1
    workdir: str = "work"
    dry_run: bool = False
    detach: bool = False  # exit once the jobs are submitted
    force: list[str] = field(default_factory=list)  # stages to run again, with what reads them
    baseline: int = 0  # the member that reports compare the others with
    summary: str | None = None
    model: Model = field(default_factory=Model)
    quant: Quant = field(default_factory=Quant)
    eplb: Eplb = field(default_factory=Eplb)
    engine: EngineSettings = field(default_factory=EngineSettings)
    cluster: Cluster = field(default_factory=Cluster)

    def sections(self) -> dict[str, Stage]:
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Stage)}

    def experiment(self) -> dict[str, Any]:
        """The settings that say what to run. Commands that agree on them are the same sweep."""
        return {key: value for key, value in asdict(self).items() if key not in MANNER}

    def check(self) -> None:
        if not self.stages:
            raise InputError(f"stages is empty; choose from: {', '.join(self.sections())}")
        for name in self.stages:
            require_choice("stages", name, *self.sections())
        for name in self.force:
            require_choice("force", name, *self.sections())
        self.model.check()
        require_choice("engine.device", self.engine.device, "auto", "cpu", "cuda")
        require_choice("engine.dtype", self.engine.dtype, "bfloat16", "float32")
        require_choice("engine.activations", self.engine.activations, "native", "stored")
        require_choice("engine.exchange", self.engine.exchange, "auto", "collectives")
        if self.engine.share_gpu and self.engine.exchange == "collectives":
            raise InputError("engine.share_gpu needs engine.exchange=auto: NCCL refuses to share")
        self._check_cluster()
        require_at_least(1, "", self, "ranks")
        sizes = "max_sequences", "max_step_tokens", "max_length", "cache_tokens"
        require_at_least(1, "engine.", self.engine, *sizes, "stall_seconds")

    def _check_cluster(self) -> None:
        cluster = self.cluster
        require_choice("cluster.name", cluster.name, "local", "slurm")
        sizes = "ranks_per_node", "cpus_per_rank", "memory_gib_per_rank", "gpu_memory_gib"
        require_at_least(1, "cluster.", cluster, *sizes)
        require_at_least(1, "cluster.", cluster, "timeout_minutes", "max_jobs", "poll_seconds")
        kinds = [name for name, stage in self.sections().items() if stage.needs != "engine"]
        for kind in cluster.jobs:
            require_choice("cluster.jobs", kind, *kinds, "engine")
        cluster.check()
        if self.detach and cluster.is_local:
            raise InputError("detach=true needs cluster=slurm: local jobs end with their launcher")
        if self.engine.share_gpu and cluster.nodes_for(max(self.ranks, 1)) > 1:
            raise InputError("engine.share_gpu needs all ranks on one node")


@cache
def schema() -> DictConfig:
    kinds = stage_types(settings=(*dir(Config()), "hydra", "defaults"))
    sections = [(name, kind, field(default_factory=kind)) for name, kind in kinds.items()]
    root = OmegaConf.structured(make_dataclass("Config", sections, bases=(Config,), frozen=True))
    for node in _nodes(root):  # OmegaConf would refuse overrides of a frozen dataclass
        OmegaConf.set_readonly(node, None)
    return root


def _nodes(node: DictConfig) -> Iterator[DictConfig]:
    yield node
    for _, child in node.items_ex(resolve=False):
        if isinstance(child, DictConfig):
            yield from _nodes(child)


def parse(composed: DictConfig) -> Config:
    try:
        # Hydra lets `+key=value` past the schema, so merge into it once more.
        plain = OmegaConf.to_container(composed)
        config = cast(Config, OmegaConf.to_object(OmegaConf.merge(schema(), plain)))
    except OmegaConfBaseException as error:
        raise InputError(describe_error(error)) from None
    config.check()
    return config


def describe_error(error: OmegaConfBaseException) -> str:
    is_variable = isinstance(error, InterpolationResolutionError | GrammarParseError)
    hint = "; write a shell's variable as $NAME or \\${NAME}" * is_variable
    return f"{error.full_key}: {str(error).splitlines()[0]}{hint}"
