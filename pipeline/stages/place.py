"""Plan which experts each rank holds, from their load."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Context, Metrics, Stage
from bringup.runtime.config import EngineConfig
from bringup.runtime.eplb.files import read_load, read_placement, write_placement
from bringup.runtime.eplb.placement import Placement
from bringup.runtime.eplb.planner import balance, check_slots, plan

PLACEMENT = "placement.yaml"


@dataclass(frozen=True)
class Place(Stage):
    reads_weights = False
    # "recorded": measured on the tokens that the plan was made from, which flatters it.
    headline = ("slots", "recorded_balance_no_eplb", "recorded_balance")

    def skip(self, setup: Setup) -> str | None:
        return "eplb=none deals the experts out in order" if setup.eplb.name == "none" else None

    def check(self, setup: Setup) -> None:
        check_slots(setup.slots, setup.architecture.moe.experts, setup.ranks)
        for file in self.files(setup).values():
            _read_load(file, setup)

    def inputs(self, setup: Setup) -> tuple[str, ...]:
        return () if setup.eplb.load else ("record",)

    def files(self, setup: Setup) -> Mapping[str, Path]:
        return {"load": Path(setup.eplb.load).expanduser()} if setup.eplb.load else {}

    def depends_on(self, setup: Setup) -> object:
        return setup.ranks, setup.slots, setup.architecture.moe.top_k

    def run(self, context: Context) -> Metrics:
        setup = context.setup
        file = self.files(setup).get("load") or context.inputs["record"] / "load.json"
        load = _read_load(file, setup)
        placement = plan(load, setup.slots, setup.ranks)
        write_placement(context.dir / PLACEMENT, placement)
        layers, experts = load.shape
        before = balance(load, Placement.in_order(layers, experts, setup.ranks))
        after = balance(load, placement)
        return {
            "slots": setup.slots,
            "recorded_tokens": float(load.sum()) / layers / setup.architecture.moe.top_k,
            "recorded_balance": float(after.mean()),
            "recorded_balance_no_eplb": float(before.mean()),
            "recorded_worst_layer": float(after.max()),
            "recorded_worst_layer_no_eplb": float(before.max()),
        }

    def configure(self, engine: EngineConfig, result: Path) -> EngineConfig:
        model = engine.model.architecture
        placement = read_placement(
            result / PLACEMENT, model.layers, model.moe.experts, engine.ranks
        )
        return replace(engine, placement=placement)


def _read_load(file: Path, setup: Setup) -> np.ndarray:
    return read_load(file, setup.architecture.layers, setup.architecture.moe.experts)
