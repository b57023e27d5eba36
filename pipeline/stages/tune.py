"""Search the kernels' launch settings for this GPU, shape and format."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Context, Metrics, Stage
from bringup.runtime.config import EngineConfig

TABLE = "launch_table.json"


@dataclass(frozen=True)
class Tune(Stage):
    needs = "device"
    measures = True
    reads_weights = False
    headline = ("mean_speedup",)

    def skip(self, setup: Setup) -> str | None:
        return None if setup.device == "cuda" else "the ranks are on CPU, and tuning needs a GPU"

    def inputs(self, setup: Setup) -> tuple[str, ...]:
        return ("record",)

    def depends_on(self, setup: Setup) -> object:
        return setup.formats, setup.slots_per_rank

    def run(self, context: Context) -> Metrics:
        from bringup.runtime.tune import tune

        setup = context.setup
        load = json.loads((context.inputs["record"] / "load.json").read_text())["logical_count"]
        return tune(
            setup.architecture,
            setup.formats,
            setup.slots_per_rank,
            np.array(load),
            context.dir / TABLE,
            context.progress,
        )

    def configure(self, engine: EngineConfig, result: Path) -> EngineConfig:
        return replace(engine, launch_table=result / TABLE)
