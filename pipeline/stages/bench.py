"""Measure throughput and latency through the streaming server."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bringup.errors import InputError
from bringup.pipeline.bench.workload import Workload
from bringup.pipeline.prompts import prompts_file, read_prompts
from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Context, Metrics, Stage

if TYPE_CHECKING:
    from bringup.pipeline.bench.measure import Target

NOT_METRICS = ("burstiness", "failed", "max_concurrency", "num_prompts", "request_rate")


@dataclass(frozen=True)
class Bench(Workload, Stage):
    needs = "engine"
    headline = (
        "output_throughput",
        "median_ttft_ms",
        "median_tpot_ms",
        "request_goodput",
        "mean_active_experts",
    )

    seed: int = 0  # of the prompts and their arrivals
    prompts: str | None = None  # a file, in place of `input_tokens` random ones
    ladder: list[int] = field(default_factory=list)  # more concurrencies to measure
    profile: bool = False  # after the timed runs, in one more

    def check(self, setup: Setup) -> None:
        if self.seed < 0:
            raise InputError(f"bench.seed must be 0 or more, not {self.seed}")
        if self.profile and not setup.engine.is_native:
            raise InputError(f"bench.profile needs engine=native, not engine={setup.engine.name}")
        try:
            self.validate(setup.max_length)
            for point in self._points():
                point.validate(setup.max_length)
        except InputError as error:
            raise InputError(f"bench: {error}") from None
        wanted = (
            sum(point.total_requests for point in self._points()) + self.profile * self.requests
        )
        if self.prompts and len(texts := self._texts()) < wanted:
            raise InputError(
                f"bench.prompts has {len(texts)} different prompts, and the warm-ups and repeats "
                f"take {wanted}: a prefix cache would flatter one that came twice"
            )

    def files(self, setup: Setup) -> Mapping[str, Path]:
        return {"prompts": prompts_file(self.prompts)} if self.prompts else {}

    def run(self, context: Context) -> Metrics:
        if self.requests < self.concurrency and not self.request_rate:
            context.say(
                f"only bench.requests={self.requests} are in flight, not {self.concurrency}"
            )
        results, metrics = context.engine.run(self._measure(context))
        for result in results:
            own = (concurrency := result["max_concurrency"]) == self.concurrency
            name = "result.json" if own else f"result_c{concurrency}.json"
            result["random_weights"] = context.setup.random_weights
            (context.dir / name).write_text(json.dumps(result, indent=2))
            metrics |= {
                key if own else f"c{concurrency}/{key}": value
                for key, value in result.items()
                if type(value) in (int, float) and key not in NOT_METRICS
            }
        return metrics

    def _points(self) -> list["Bench"]:
        """Each has as many requests for each of its slots as the main one."""
        return [
            replace(self, concurrency=size, requests=-(-size * self.requests // self.concurrency))
            for size in sorted({self.concurrency, *self.ladder})
        ]

    def _texts(self) -> list[str]:
        return list(dict.fromkeys(read_prompts(prompts_file(str(self.prompts)))))

    async def _measure(self, context: Context) -> tuple[list[dict[str, Any]], Metrics]:
        """Each point's result, and the profile's metrics."""
        from bringup.pipeline.bench.measure import measure
        from bringup.pipeline.bench.profile import profile

        # Another server may remember the prompts of an earlier launch.
        rng = np.random.default_rng(None if context.setup.engine.is_url else self.seed)
        prompts: Iterator[str | list[int]]
        if self.prompts:
            texts = self._texts()
            prompts = (texts[index] for index in rng.permutation(len(texts)))
        else:
            prompts = self.random_prompts(context.setup.architecture.vocab_size, rng)
        async with _target(context) as (target, engine):
            try:
                run = partial(measure, target, prompts=prompts, rng=rng, progress=context.progress)
                results = {point.concurrency: await run(point) for point in self._points()}
                metrics: Metrics = {}
                if self.profile:
                    once = partial(run, replace(self, repeats=1, warmup_requests=0))
                    tokens = results[self.concurrency]["total_output_tokens"]
                    metrics = await profile(context, once, tokens)
                return [result | {"engine": engine} for result in results.values()], metrics
            finally:
                if error := context.engine.error:  # of which failed requests are only the symptom
                    raise error


@asynccontextmanager
async def _target(context: Context) -> AsyncIterator[tuple["Target", dict[str, Any]]]:
    """With what is known of the engine behind it."""
    from bringup.pipeline.bench.measure import Target
    from bringup.runtime.engine import Engine
    from bringup.runtime.server.app import serving

    engine, setup = context.engine, context.setup
    about: dict[str, Any] = {"name": setup.engine.name}
    if isinstance(engine, Engine):
        about |= asdict(engine.info) | {"startup_seconds": engine.startup_seconds}
        async with serving(engine, setup.name) as url:
            yield Target(url, setup.name, engine.activity), about
    else:
        all_tokens = setup.engine.preset.all_tokens
        yield Target(engine.url, engine.model, key=engine.key, all_tokens=all_tokens), about
