"""Plan which experts each rank holds, from their load, or take a ready placement."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bringup.errors import InputError
from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Context, Metrics, Stage
from bringup.runtime.config import EngineConfig
from bringup.runtime.eplb.files import VLLM, read_placement, write_placements
from bringup.runtime.eplb.loads import read_halves
from bringup.runtime.eplb.placement import Placement
from bringup.runtime.eplb.planner import balance, check_nodes, check_slots, plan

NODES = "nodes.json"  # what replanning needs, and the other engines' layouts have no room for


@dataclass(frozen=True)
class Place(Stage):
    reads_weights = False
    version = 2
    headline = (
        "slots",
        "held_out_tokens",
        "held_out_balance_no_eplb",
        "held_out_balance",
        "recorded_balance_no_eplb",
        "recorded_balance",
    )

    def skip(self, setup: Setup) -> str | None:
        return "eplb=none deals the experts out in order" if setup.eplb.name == "none" else None

    def check(self, setup: Setup) -> None:
        eplb, experts = setup.eplb, setup.architecture.moe.experts
        if _ready_placement(setup) and eplb.slots not in (None, setup.slots):
            raise InputError(f"eplb.slots is {eplb.slots}, but {eplb.placement} has {setup.slots}")
        check_slots(setup.slots, experts, setup.ranks)
        check_nodes(setup.slots, experts, setup.ranks, eplb.nodes, eplb.groups)
        if file := self.files(setup).get("load"):
            _read_halves(file, setup)

    def inputs(self, setup: Setup) -> tuple[str, ...]:
        return () if self.files(setup) else ("record",)

    def files(self, setup: Setup) -> Mapping[str, Path]:
        named = {"load": setup.eplb.load, "placement": setup.eplb.placement}
        return {name: Path(file).expanduser() for name, file in named.items() if file}

    def depends_on(self, setup: Setup) -> object:
        eplb, top_k = setup.eplb, setup.architecture.moe.top_k
        return setup.ranks, setup.slots, top_k, eplb.nodes, eplb.groups, eplb.layer_updates_per_iter

    def run(self, context: Context) -> Metrics:
        setup, eplb = context.setup, context.setup.eplb
        file = self.files(setup).get("load")
        if "record" in context.inputs:
            file = context.inputs["record"] / "load_halves.json"
        metrics: Metrics = {"slots": setup.slots, "held_out_tokens": 0}
        placement = _ready_placement(setup)
        if file:
            first, second = _read_halves(file, setup)
            placement = placement or _plan(first + second, setup)
            metrics |= _measure("recorded", first + second, placement, setup)
            if eplb.placement:
                context.say("no held-out balance: the placement may have been made from this load")
            elif second.any():
                metrics |= _measure("held_out", second, _plan(first, setup), setup)
            else:
                cause = (
                    f"{eplb.load} has only one step" if eplb.load else "there is only one prompt"
                )
                context.say(
                    f"no held-out balance: {cause}. recorded_balance is measured on the tokens "
                    "that the plan was made from, which flatters it"
                )
        else:
            context.say("no balance to report: give eplb.load to measure this placement")
        assert placement is not None
        layers = setup.architecture.moe_layers
        write_placements(context.dir, placement, layers, eplb.layer_updates_per_iter)
        nodes = {"version": 1, "nodes": eplb.nodes, "groups": eplb.groups}
        (context.dir / NODES).write_text(json.dumps(nodes))
        return metrics

    def configure(self, engine: EngineConfig, result: Path) -> EngineConfig:
        model = engine.model.architecture
        file = read_placement(result / VLLM)
        placement = file.fit(model.moe_layers, model.moe.experts, engine.ranks)
        stored = json.loads((result / NODES).read_text())
        placement = replace(placement, nodes=stored["nodes"], groups=stored["groups"])
        return replace(engine, placement=placement)


def _ready_placement(setup: Setup) -> Placement | None:
    file, model = setup.eplb.placement_file, setup.architecture
    return file.fit(model.moe_layers, model.moe.experts, setup.ranks) if file else None


def _read_halves(file: Path, setup: Setup) -> np.ndarray:
    return read_halves(file, setup.architecture.moe_layers, setup.architecture.moe.experts)


def _plan(load: np.ndarray, setup: Setup) -> Placement:
    return plan(load, setup.slots, setup.ranks, setup.eplb.nodes, setup.eplb.groups)


def _measure(name: str, load: np.ndarray, placement: Placement, setup: Setup) -> Metrics:
    layers, experts = load.shape
    metrics = {f"{name}_tokens": float(load.sum()) / layers / setup.architecture.moe.top_k}
    in_order = Placement.in_order(layers, experts, setup.ranks)
    for suffix, each in ("", placement), ("_no_eplb", in_order):
        ratios = balance(load, each)
        metrics[f"{name}_balance{suffix}"] = float(ratios.mean())
        metrics[f"{name}_worst_layer{suffix}"] = float(ratios.max())
    return metrics
