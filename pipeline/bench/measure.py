"""One workload against a running server: warm-up, repeats, and the result."""

import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from bringup.pipeline.bench.client import Load, Trace, drive
from bringup.pipeline.bench.metrics import median_run, summarize
from bringup.pipeline.bench.workload import Workload
from bringup.runtime.config import Progress
from bringup.runtime.request import ExpertActivity


async def _unknown() -> ExpertActivity:
    return ExpertActivity(0, 0)


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    activity: Callable[[], Awaitable[ExpertActivity]] = _unknown
    key: str = ""
    all_tokens: int | None = 0  # its `top_k` for that. Unsent, it may be the model's default


async def measure(
    target: Target,
    workload: Workload,
    prompts: Iterator[str | list[int]],
    rng: np.random.Generator,
    progress: Progress,
) -> dict[str, Any]:
    """Each run takes new prompts, so that no prefix cache could help it."""
    warmup = workload.warmup()
    total, sent = workload.total_requests, 0
    common: dict[str, Any] = {"model": target.model}
    if (top_k := workload.top_k or target.all_tokens) is not None:
        common["top_k"] = top_k

    async def send(part: Workload) -> list[Trace]:
        nonlocal sent
        bodies = [body | common for body in part.bodies(prompts, rng)]
        load = Load(target.url, part.concurrency, bodies, part.arrivals(rng), target.key)
        traces = await drive(load, lambda done, _: progress(sent + done, total))
        sent += len(traces)
        return traces

    progress(0, total)
    if warmup.requests:
        await send(warmup)
    runs = []
    for _ in range(workload.repeats):
        before = await target.activity()
        run = summarize(await send(workload), workload.goodput)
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
        "request_rate": workload.request_rate or "inf",
        "burstiness": workload.burstiness,
        "max_concurrency": workload.concurrency,
        "workload": asdict(workload),
    }
