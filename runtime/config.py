"""What an engine is started with. Imports no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bringup.runtime.architecture import Architecture
from bringup.runtime.eplb.placement import Placement

Progress = Callable[[int, int], None]  # told the units done so far, and their total


@dataclass(frozen=True)
class RandomWeights:
    """Seeded weights of the real shape, made on the device."""

    seed: int = 0
    formats: Mapping[str, str] = field(default_factory=dict)  # by weight kind; bf16 if absent
    routing_skew: float = 0.0  # the sigma of a log-normal gain on each row of a router


@dataclass(frozen=True)
class ModelSource:
    architecture: Architecture
    weights: Path | RandomWeights  # a checkpoint folder, or none


@dataclass(frozen=True)
class EngineConfig:
    model: ModelSource
    ranks: int = 1
    device: str = "cpu"  # or "cuda": each rank of a node takes one of its GPUs
    dtype: str = "bfloat16"  # or "float32", on the torch references with no activation rounded
    activations: str = "native"  # or "stored": rounded by the input scales, on the references
    placement: Placement | None = None  # None deals the experts out in order
    layer_updates_per_iter: int = 0  # the most layers that are rebalanced in a step; 0 is static
    window_tokens: int = 16384  # of all ranks; the mean age of the load that rebalancing follows
    exchange: str = "auto"  # or "collectives", even between GPUs that could be one-sided
    share_gpu: bool = False  # all ranks take turns on the first GPU
    stall_seconds: float = 120.0  # that the ranks may go without progress, once they have loaded
    launch_table: str = "shipped"  # or the kernels' "defaults", or a file from `tune`
    max_sequences: int = 256  # running at once, on each rank
    max_step_tokens: int = 8192  # in one step, on each rank
    max_length: int = 40960  # of a prompt and its completion; the model's own limit also holds
    cache_tokens: int | None = None  # on each rank; None takes a share of the free memory
    nodes: int = 1  # on all but the first, `remote.host_ranks` starts the ranks
    shared_folder: Path | None = None  # empty, private, and on every node, if there are several

    @property
    def ranks_per_node(self) -> int:
        return self.ranks // self.nodes
