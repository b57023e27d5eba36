"""Search the kernels' launch settings for this GPU, shape and format."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from bringup.errors import InputError
from bringup.kernels.table import TOKEN_COUNTS
from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Context, Metrics, Stage
from bringup.runtime.config import EngineConfig

TABLE = "launch_table.json"


@dataclass(frozen=True)
class Tune(Stage):
    needs = "device"
    measures = True
    reads_weights = False
    headline = ("mean_speedup", "untuned")

    tokens: list[int] = field(default_factory=lambda: list(TOKEN_COUNTS))  # others keep defaults
    budget_minutes: float = 3.0  # no search starts after this

    def skip(self, setup: Setup) -> str | None:
        if not setup.engine.is_native:
            return f"it tunes our kernels; give {setup.engine.name} its own as engine.tuned"
        return None if setup.device == "cuda" else "the ranks are on CPU, and tuning needs a GPU"

    def check(self, setup: Setup) -> None:
        if not self.budget_minutes > 0:
            raise InputError(f"tune.budget_minutes={self.budget_minutes} must be above 0")
        if not self.tokens or not set(self.tokens) <= set(TOKEN_COUNTS):
            raise InputError(f"tune.tokens={self.tokens} must be some of {list(TOKEN_COUNTS)}")

    def inputs(self, setup: Setup) -> tuple[str, ...]:
        return ("record",)

    def depends_on(self, setup: Setup) -> object:
        return setup.formats, setup.slots_per_rank, setup.ranks

    def run(self, context: Context) -> Metrics:
        from bringup.runtime.tune import Target, tune

        setup = context.setup
        load = json.loads((context.inputs["record"] / "load.json").read_text())["logical_count"]
        shape = setup.architecture, setup.formats, setup.slots_per_rank, setup.ranks
        target = Target(*shape, np.array(load))
        seconds = 60 * self.budget_minutes
        return tune(target, set(self.tokens), seconds, context.dir / TABLE, context.progress)

    def configure(self, engine: EngineConfig, result: Path) -> EngineConfig:
        return replace(engine, launch_table=result / TABLE)
