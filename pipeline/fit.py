"""Whether a plan fits its machines' GPUs, memory and disks, and what to try if not."""

import shutil
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bringup.errors import InputError
from bringup.pipeline.engines.preset import installation
from bringup.pipeline.machine import host_memory
from bringup.pipeline.plan import Plan, Step
from bringup.pipeline.setup import Eplb, Quant, Setup
from bringup.pipeline.source import hub_cache
from bringup.runtime.capacity import cache_bytes, fit_capacity
from bringup.runtime.config import EngineConfig
from bringup.runtime.gpu_limits import unsupported_size
from bringup.runtime.memory import weight_bytes

WEIGHT_SHARE = 0.9  # of a device's memory; the cache and activations need the rest
RANK_BYTES = 2**29  # a process that has imported torch, or its CUDA context


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**27 else f"{size / 2**20:.1f} MiB"


def rank_bytes(setup: Setup, engine: EngineConfig) -> int:
    formats = {} if engine.activations == "stored" else setup.formats  # it holds them dequantised
    return weight_bytes(
        setup.architecture, formats, setup.slots_per_rank, setup.device, engine.dtype
    )


def memory_per_rank(plan: Plan) -> dict[str, int]:
    """What a rank will hold, by the rule with which it sizes its caches."""
    setup, engine = plan.setup, plan.engine
    bare = rank_bytes(replace(setup, eplb=Eplb()), engine)
    parts = {"weights": bare, "spare slots": rank_bytes(setup, engine) - bare}
    if (memory := device_bytes(plan)) is not None:
        sharing = 1 if plan.gpus and not engine.share_gpu else setup.ranks
        free = memory - sharing * (sum(parts.values()) + RANK_BYTES)
        with suppress(InputError):  # `misfit` tells of that
            slots, pages = fit_capacity(engine, free // (1 if plan.gpus else engine.nodes))
            slot_bytes, page_bytes = cache_bytes(engine)
            parts |= {"KV cache": pages * page_bytes, "recurrent state": slots * slot_bytes}
    return parts


def misfit(plan: Plan) -> str | None:
    if any(step.stage.needs == "engine" for step in plan.reading_weights):
        size = unsupported_size(plan.engine) if plan.setup.engine.is_native else None
        return size or _memory(plan) or _gpu_count(plan) or _missing_server(plan)
    return None


def _missing_server(plan: Plan) -> str | None:
    engine = plan.setup.engine
    if engine.is_native or not plan.cluster.is_local or installation(engine):
        return None
    return f"engine={engine.name} needs {engine.preset.command[0]}, which is not on the PATH"


def device_bytes(plan: Plan) -> int | None:
    """Of the smallest GPU, or of the host memory that the ranks share."""
    if plan.gpus:
        return min(
            filter(None, (gpu.memory for gpu in plan.gpus[: plan.setup.ranks])), default=None
        )
    if plan.cluster.is_local:
        return host_memory()
    return plan.cluster.memory_gib_per_rank * plan.setup.ranks * 2**30


def _gpu_count(plan: Plan) -> str | None:
    ranks, gpus = plan.setup.ranks, len(plan.gpus)
    if plan.engine.share_gpu or not 0 < gpus < ranks:
        return None
    return (
        f"too many ranks: ranks={ranks} takes a GPU each, and this machine shows {gpus}. "
        f"Try ranks={gpus}, or engine.device=cpu, or engine.share_gpu=true for a slow check"
    )


def _memory(plan: Plan) -> str | None:
    setup = plan.setup
    if (memory := device_bytes(plan)) is None:
        return None
    ranks_here = setup.ranks if plan.engine.share_gpu else min(setup.ranks, len(plan.gpus) or 1)

    def need(setup: Setup) -> int:
        weights = rank_bytes(setup, plan.engine)
        if not plan.gpus:
            return setup.ranks * (weights + RANK_BYTES)
        return setup.ranks * weights if plan.engine.share_gpu else weights

    def fits(setup: Setup) -> bool:
        return need(setup) <= WEIGHT_SHARE * memory

    def cut(layers: int) -> Setup:
        source = replace(setup.source, architecture=setup.architecture.first_layers(layers))
        return replace(setup, source=source, ranks=ranks_here)

    if fits(setup):
        return None
    options = []
    for name, projection in ("fp8", "fp8"), ("nvfp4", "bf16"), ("mxfp4", "bf16"):
        with suppress(InputError):  # a family may lack the format
            if fits(replace(setup, quant=Quant(name, {"projection": projection, "expert": name}))):
                options.append(f"quant={name}")
                break
    counts = [2**power for power in range(7)] if plan.gpus else [1]
    if ranks := next((n for n in counts if fits(replace(setup, ranks=n))), None):
        options.append(f"ranks={ranks}" + f" on {ranks} such GPUs" * bool(plan.gpus))
    depths = setup.architecture.moe_layers[1:]
    if fitting := bisect_left(depths, True, key=lambda count: not fits(cut(count))):
        layers = depths[fitting - 1]
        options.append(f"model.weights=random model.layers={layers} ranks={ranks_here}")
    where = "on each GPU, which has" if plan.gpus else "on CPU, and there are"
    return (
        f"the model is too large for memory: with ranks={setup.ranks} its weights need "
        f"{gib(need(setup))} {where} {gib(memory)} ({WEIGHT_SHARE:.0%} may hold weights). "
        f"Try {', or '.join(options or ['a smaller model, such as model=granite_1b'])}"
    )


def writes(plans: Sequence[Plan]) -> tuple[int, int]:
    """The bytes of results still to write, and of downloads."""
    results = {step.key: _unwritten(step, plan.setup) for plan in plans for step in plan.pending}
    downloads = {plan.setup.name: plan.download_bytes for plan in plans if plan.needs_download}
    return sum(results.values()), sum(downloads.values())


def disk_misfit(plans: Sequence[Plan], workdir: Path) -> str | None:
    results, downloads = writes(plans)
    places = [(workdir, results), *([(hub_cache(), downloads)] if downloads else [])]
    totals: dict[int, int] = defaultdict(int)
    for path, size in places:
        folder = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        totals[disk := folder.stat().st_dev] += size
        if totals[disk] > (free := shutil.disk_usage(folder).free):
            return (
                f"the model is too large for the disk of {path}: the run writes "
                f"{gib(totals[disk])} there, and {gib(free)} is free. Try workdir= and HF_HOME "
                "on a larger disk, or model.weights=random"
            )
    return None


def _unwritten(step: Step, setup: Setup) -> int:
    assert step.result is not None
    begun = step.result.scratch.glob("*.safetensors")
    return max(0, step.stage.disk_bytes(setup) - sum(file.stat().st_size for file in begun))
