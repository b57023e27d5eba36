"""Measure throughput and latency through the streaming server."""

import json
from dataclasses import asdict, dataclass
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

    def check(self, setup: Setup) -> None:
        if self.seed < 0:
            raise InputError(f"bench.seed must be 0 or more, not {self.seed}")
        try:
            self.validate(setup.max_length)
        except InputError as error:
            raise InputError(f"bench: {error}") from None

    def run(self, context: Context) -> Metrics:
        result = context.engine.run(self._measure(context))
        result["engine"] = asdict(context.engine.info)
        result["random_weights"] = context.setup.random_weights
        (context.dir / "result.json").write_text(json.dumps(result, indent=2))
        return {
            key: value
            for key, value in result.items()
            if type(value) in (int, float) and key not in NOT_METRICS
        }

    async def _measure(self, context: Context) -> dict[str, Any]:
        from bringup.pipeline.bench.measure import Target, measure
        from bringup.runtime.server.app import serving

        engine, setup = context.engine, context.setup
        rng = np.random.default_rng(self.seed)
        async with serving(engine, setup.name) as url:
            target = Target(url, setup.name, setup.architecture.vocab_size, engine.activity)
            try:
                return await measure(target, self, rng, context.progress)
            finally:
                if engine.error:  # the cause, of which failed requests are only the symptom
                    raise engine.error
