"""What every stage of a run shares: the model, its number formats, its ranks and their device."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from bringup.errors import InputError, require_at_least, require_choice
from bringup.pipeline.engines.settings import EngineSettings
from bringup.pipeline.scoring.protocol import Scoring
from bringup.runtime.architecture import Architecture
from bringup.runtime.checkpoint.layouts import check_family, check_recipe
from bringup.runtime.config import EngineConfig, ModelSource, RandomWeights
from bringup.runtime.eplb.files import PlacementFile, read_placement
from bringup.runtime.eplb.planner import default_slots


@dataclass(frozen=True)
class Quant:
    """The schema of `conf/quant`."""

    name: str = "source"
    formats: dict[str, str] = field(default_factory=dict)  # by weight kind; as stored if absent
    rule: str = "mse"  # NVFP4's block scales: by least error, or by each block's "max"

    def __post_init__(self) -> None:
        check_recipe(self.formats)
        require_choice("quant.rule", self.rule, "mse", "max")


@dataclass(frozen=True)
class Eplb:
    """The schema of `conf/eplb`."""

    name: str = "none"
    slots: int | None = None  # in a layer, over all ranks; by default, EPLB adds an eighth
    load: str | None = None  # a dump of expert counts to plan from, in place of `record`'s
    placement: str | None = None  # a ready one, in place of planning
    nodes: int = 1
    groups: int | None = None  # of experts, each kept on one node
    layer_updates_per_iter: int = 0  # above 0, the engine rebalances while serving
    window_tokens: int = EngineConfig.window_tokens

    def __post_init__(self) -> None:
        require_choice("eplb.name", self.name, "none", "static", "online")
        require_at_least(1, "eplb.", self, "nodes", "groups", "window_tokens")
        require_at_least(0, "eplb.", self, "layer_updates_per_iter")
        changed = [key.name for key in fields(self) if getattr(self, key.name) != key.default]
        if self.name == "none" and changed:
            raise InputError(f"eplb.{changed[0]} needs eplb=static or eplb=online")

    @cached_property
    def placement_file(self) -> PlacementFile | None:
        return read_placement(Path(self.placement).expanduser()) if self.placement else None


@dataclass(frozen=True)
class Setup:
    name: str  # as clients of the server know the model
    config: dict[str, Any]  # the source's config.json, or its recipe's stand-in
    source: ModelSource  # before conversion. A hub checkpoint's folder is filled after the checks
    source_key: str  # names the source's content
    stored_formats: Mapping[str, str]  # by weight kind; bf16 if absent
    quant: Quant
    eplb: Eplb
    ranks: int
    device: str  # "cpu" or "cuda"
    max_length: int = EngineConfig.max_length  # of a prompt and its completion, in the engine
    engine: EngineSettings = field(default_factory=EngineSettings)
    scoring: Scoring = field(default_factory=Scoring)  # the settings of `gsm8k`
    is_local: bool = True  # whether jobs run on the launcher's machine
    source_stamp: str = ""  # of the files of a checkpoint folder, at the launch

    def __post_init__(self) -> None:
        check_family(self.architecture, self.formats)

    @property
    def architecture(self) -> Architecture:
        return self.source.architecture

    @property
    def random_weights(self) -> bool:
        return isinstance(self.source.weights, RandomWeights)

    @property
    def formats(self) -> dict[str, str]:
        """What the engine runs, by weight kind; bf16 if absent."""
        return {**self.stored_formats, **self.quant.formats}

    @property
    def slots(self) -> int:
        """For the experts of one layer, over all ranks."""
        if self.eplb.placement_file:
            return self.eplb.placement_file.slots
        if self.eplb.slots is not None:
            return self.eplb.slots
        return default_slots(self.architecture.moe.experts, self.ranks, self.eplb.name != "none")

    @property
    def foreign_slots(self) -> int:
        """As `slots`, in another engine. Without EPLB it does not round them up for the ranks."""
        return self.architecture.moe.experts if self.eplb.name == "none" else self.slots

    @property
    def slots_per_rank(self) -> int:
        return self.slots // self.ranks
