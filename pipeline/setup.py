"""What every stage of a run shares: the model, its number formats, its ranks and their device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bringup.errors import InputError
from bringup.runtime.architecture import Architecture
from bringup.runtime.checkpoint.layouts import check_recipe
from bringup.runtime.config import EngineConfig, ModelSource, RandomWeights
from bringup.runtime.eplb.planner import default_slots


@dataclass(frozen=True)
class Quant:
    """The schema of `conf/quant`."""

    name: str = "source"
    formats: dict[str, str] = field(default_factory=dict)  # by weight kind; as stored if absent
    rule: str = "mse"  # NVFP4's block scales: by least error, or by each block's "max"

    def __post_init__(self) -> None:
        check_recipe(self.formats)
        if self.rule not in ("mse", "max"):
            raise InputError(f"quant.rule is {self.rule!r}; supported: mse, max")


@dataclass(frozen=True)
class Eplb:
    """The schema of `conf/eplb`."""

    name: str = "none"
    slots: int | None = None  # in a layer, over all ranks; by default, static adds an eighth
    load: str | None = None  # a file of expert counts to plan from, in place of `record`'s

    def __post_init__(self) -> None:
        if self.name not in ("none", "static"):
            raise InputError(f"eplb.name is {self.name!r}; supported: none, static")
        if self.name == "none" and (self.slots is not None or self.load is not None):
            raise InputError("eplb.slots and eplb.load need eplb=static")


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
        if self.eplb.slots is not None:
            return self.eplb.slots
        return default_slots(self.architecture.moe.experts, self.ranks, self.eplb.name != "none")

    @property
    def slots_per_rank(self) -> int:
        return self.slots // self.ranks
