"""One workload against a running server: warm-up, repeats, and the result."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from bringup.pipeline.bench.client import Load, Trace, drive
from bringup.pipeline.bench.metrics import median_run, summarize
from bringup.pipeline.bench.workload import Workload
from bringup.runtime.config import Progress
from bringup.runtime.request import ExpertActivity


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    vocab_size: int
    activity: Callable[[], Awaitable[ExpertActivity]]


async def measure(
    target: Target, workload: Workload, rng: np.random.Generator, progress: Progress
) -> dict[str, Any]:
    """Each run draws new prompts from `rng`, so that no prefix cache could help it."""
    warmup = workload.warmup()
    total, sent = warmup.requests + workload.repeats * workload.requests, 0

    async def send(part: Workload) -> list[Trace]:
        nonlocal sent
        load = Load(target.url, part.concurrency, part.bodies(target.model, target.vocab_size, rng))
        traces = await drive(load, lambda done, _: progress(sent + done, total))
        sent += len(traces)
        return traces

    progress(0, total)
    if warmup.requests:
        await send(warmup)
    runs = []
    for _ in range(workload.repeats):
        before = await target.activity()
        run = summarize(await send(workload))
        after = await target.activity()
        if steps := after.layer_steps - before.layer_steps:
            run["mean_active_experts"] = (after.active_slots - before.active_slots) / steps
        runs.append(run)
    return _settings(target, workload) | median_run(runs)


def _settings(target: Target, workload: Workload) -> dict[str, Any]:
    return {
        "date": time.strftime("%Y%m%d-%H%M%S"),
        "endpoint_type": "openai",
        "backend": "openai",
        "label": None,
        "model_id": target.model,
        "tokenizer_id": target.model,
        "num_prompts": workload.requests,
        "request_rate": "inf",
        "burstiness": 1.0,
        "max_concurrency": workload.concurrency,
        "workload": asdict(workload),
    }
