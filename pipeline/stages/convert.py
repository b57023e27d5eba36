"""Write the checkpoint in the formats of `quant`, as a standard Hugging Face folder."""

import time
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Context, Metrics, Stage
from bringup.runtime.architecture import QUANTIZABLE
from bringup.runtime.checkpoint.plan import plan_conversion
from bringup.runtime.checkpoint.schemes import method_for
from bringup.runtime.config import EngineConfig
from bringup.runtime.documents import read_json
from bringup.runtime.memory import checkpoint_bytes


@dataclass(frozen=True)
class Convert(Stage):
    needs = "device"
    resumable = True
    version = 2
    headline = ("source_gb", "output_gb", "relative_error")

    def skip(self, setup: Setup) -> str | None:
        if setup.random_weights:
            return "random weights are made in their format"
        wanted = setup.quant.formats
        if not wanted:
            return "the checkpoint runs as stored"
        # A kind that is only partly quantised is listed as bf16, so ask the config too.
        scheme = setup.config.get("quantization_config")
        method = scheme and scheme.get("quant_method")
        partly = "bf16" in wanted.values() or method != _method(setup)
        if scheme and partly and method != "mxfp4":  # gpt-oss's has only experts quantised
            return None
        if all(setup.stored_formats.get(kind, "bf16") == wanted[kind] for kind in wanted):
            return f"the checkpoint is already {setup.quant.name}"
        return None

    def check(self, setup: Setup) -> None:
        _method(setup)

    def inputs(self, setup: Setup) -> tuple[str, ...]:
        return ("record",) if _method(setup) == "modelopt" else ()  # for its input scales

    def depends_on(self, setup: Setup) -> object:
        return setup.source_key, setup.quant.formats, setup.quant.rule

    def disk_bytes(self, setup: Setup) -> int:
        return checkpoint_bytes(setup.architecture, setup.formats)

    def run(self, context: Context) -> Metrics:
        from bringup.runtime.checkpoint.convert import convert
        from bringup.runtime.checkpoint.encode import Loss

        started, resumed = time.perf_counter(), any(context.dir.iterdir())
        setup = context.setup
        source = setup.source.weights
        assert isinstance(source, Path)  # or the stage is skipped
        plan = plan_conversion(source, setup.architecture, setup.quant.formats)
        recorded = context.inputs.get("record")
        ranges = read_json(recorded / "ranges.json")["ranges"] if recorded else {}
        by_error = setup.quant.rule == "mse"
        layers = convert(plan, context.dir, context.progress, ranges, by_error, setup.device)
        total = reduce(Loss.merge, layers.values(), Loss())
        metrics = {
            "source_gb": plan.source_bytes / 1e9,
            "output_gb": plan.output_bytes / 1e9,
            "tensors": len(plan.tensors),
            "converted_weights": total.weights,
            "relative_error": total.relative,
            "worst_relative_error": total.worst,
        }
        if not resumed:
            metrics["source_gb_per_s"] = metrics["source_gb"] / (time.perf_counter() - started)
        return metrics | {f"relative_error/{name}": loss.relative for name, loss in layers.items()}

    def configure(self, engine: EngineConfig, result: Path) -> EngineConfig:
        return replace(engine, model=replace(engine.model, weights=result))


def _method(setup: Setup) -> str | None:
    return method_for([setup.formats.get(kind, "bf16") for kind in QUANTIZABLE])
