"""Write the checkpoint in the formats of `quant`, as a standard Hugging Face folder."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Context, Metrics, Stage
from bringup.runtime.checkpoint.plan import plan_conversion
from bringup.runtime.config import EngineConfig
from bringup.runtime.memory import checkpoint_bytes


@dataclass(frozen=True)
class Convert(Stage):
    headline = ("source_gb", "output_gb", "relative_error")

    def skip(self, setup: Setup) -> str | None:
        if setup.random_weights:
            return "random weights are made in their format"
        wanted = setup.quant.formats
        if not wanted:
            return "the checkpoint runs as stored"
        # A kind that is only partly quantised is listed as bf16, so ask the config too.
        if "bf16" in wanted.values() and setup.config.get("quantization_config"):
            return None
        if all(setup.stored_formats.get(kind, "bf16") == wanted[kind] for kind in wanted):
            return f"the checkpoint is already {setup.quant.name}"
        return None

    def depends_on(self, setup: Setup) -> object:
        return setup.source_key, setup.quant.formats

    def disk_bytes(self, setup: Setup) -> int:
        return checkpoint_bytes(setup.architecture, setup.formats)

    def run(self, context: Context) -> Metrics:
        from bringup.runtime.checkpoint.convert import convert

        started = time.perf_counter()
        setup = context.setup
        source = setup.source.weights
        assert isinstance(source, Path)  # or the stage is skipped
        plan = plan_conversion(source, setup.architecture, setup.quant.formats)
        losses = convert(plan, source, context.dir, context.progress).values()
        errors = [loss.error / loss.source for loss in losses if loss.source]
        error, norm = sum(loss.error for loss in losses), sum(loss.source for loss in losses)
        return {
            "source_gb": plan.source_bytes / 1e9,
            "output_gb": plan.output_bytes / 1e9,
            "tensors": len(plan.tensors),
            "converted_weights": len(losses),
            "relative_error": math.sqrt(error / norm) if norm else 0.0,
            "worst_relative_error": math.sqrt(max(errors, default=0.0)),
            "source_gb_per_s": plan.source_bytes / 1e9 / (time.perf_counter() - started),
        }

    def configure(self, engine: EngineConfig, result: Path) -> EngineConfig:
        return replace(engine, model=replace(engine.model, weights=result))
