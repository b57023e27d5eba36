"""What every stage of a run shares: the model, its number formats, its ranks and their device."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from bringup.runtime.architecture import Architecture
from bringup.runtime.config import ModelSource, RandomWeights


@dataclass(frozen=True)
class Quant:
    """The schema of `conf/quant`."""

    name: str = "source"
    formats: dict[str, str] = field(default_factory=dict)  # by weight kind; as stored if absent


@dataclass(frozen=True)
class Eplb:
    """The schema of `conf/eplb`."""

    name: str = "none"
    slots: int | None = None  # in a layer, over all ranks; None adds no spares
    load: str | None = None  # a file of expert counts to plan from, in place of `record`'s


@dataclass(frozen=True)
class Setup:
    source: ModelSource  # before conversion. A hub checkpoint's folder is filled after the checks
    source_key: str  # names the source's content
    stored_formats: Mapping[str, str]  # by weight kind; bf16 if absent
    quant: Quant
    eplb: Eplb
    ranks: int
    device: str  # "cpu" or "cuda"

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
    def slots_per_rank(self) -> int:
        return -(-(self.eplb.slots or self.architecture.moe.experts) // self.ranks)
