"""Measure throughput and latency through the streaming server."""

import json
import re
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from bringup.errors import InputError
from bringup.pipeline.bench.workload import Workload
from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Context, Metrics, Stage

NOT_METRICS = ("burstiness", "failed", "max_concurrency", "num_prompts")


@dataclass(frozen=True)
class Bench(Workload, Stage):
    needs = "engine"
    headline = ("output_throughput", "median_ttft_ms", "median_tpot_ms", "mean_active_experts")

    seed: int = 0  # of the prompts
    extra: dict[str, Workload] = field(default_factory=dict)  # more workloads, by name

    def check(self, setup: Setup) -> None:
        if self.seed < 0:
            raise InputError(f"bench.seed must be 0 or more, not {self.seed}")
        for name in self.extra:
            if not re.fullmatch(r"[\w-]+", name):
                raise InputError(f"bench.extra: {name!r} must be letters, digits, _ and -")
        self._validate(setup.architecture.max_length)

    def run(self, context: Context) -> Metrics:
        self._validate(context.engine.info.max_length)
        metrics = {}
        for name, result in context.engine.run(self._measure(context)).items():
            prefix = f"{name}." if name else ""
            result["random_weights"] = context.setup.random_weights
            (context.dir / f"{prefix}result.json").write_text(json.dumps(result, indent=2))
            for key, value in result.items():
                if type(value) in (int, float) and key not in NOT_METRICS:
                    metrics[prefix + key] = value
        return metrics

    def _workloads(self) -> dict[str, Workload]:
        own = Workload(**{each.name: getattr(self, each.name) for each in fields(Workload)})
        return {"": own, **self.extra}

    def _validate(self, max_length: int) -> None:
        for name, workload in self._workloads().items():
            try:
                workload.validate(max_length)
            except InputError as error:
                raise InputError(f"bench{name and '.extra.'}{name}: {error}") from None

    async def _measure(self, context: Context) -> dict[str, dict[str, Any]]:
        from bringup.pipeline.bench.measure import Target, measure
        from bringup.runtime.server.app import serving

        engine, setup = context.engine, context.setup
        rng = np.random.default_rng(self.seed)
        async with serving(engine, setup.name) as url:
            target = Target(url, setup.name, setup.architecture.vocab_size, engine.activity)
            try:
                return {
                    name: await measure(target, workload, rng, context.progress)
                    for name, workload in self._workloads().items()
                }
            finally:
                if engine.error:  # the cause, of which failed requests are only the symptom
                    raise engine.error
