"""Finds launch settings for every op of a model that has some."""

import heapq
import statistics
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from bringup.kernels import problems
from bringup.kernels.search import Problem, search
from bringup.kernels.table import Table
from bringup.runtime.architecture import Architecture, DeltaNetSpec, ExpertWeights
from bringup.runtime.config import ModelSource, Progress, RandomWeights
from bringup.runtime.layers.block import MIXERS
from bringup.runtime.weights import open_weights


@dataclass(frozen=True)
class Target:
    model: Architecture
    formats: Mapping[str, str]
    slots: int  # on one rank
    ranks: int
    load: np.ndarray  # [layers, experts] tokens routed


@torch.inference_mode()
def tune(
    target: Target, token_counts: Collection[int], seconds: float, path: Path, progress: Progress
) -> dict[str, float]:
    """Writes the table, and returns the times. Small counts go first, in case time runs out."""
    torch.manual_seed(0)
    deadline, ops = time.monotonic() + seconds, list(_problems(target))
    table = Table(gpu=torch.cuda.get_device_name(), triton=version("triton"))
    counts, untuned = sorted(token_counts), 0
    metrics: dict[str, float] = {}
    gains: list[float] = []
    for problem in heapq.merge(*ops, key=lambda problem: problem.tokens):
        if problem.tokens not in counts:
            continue
        if gains and time.monotonic() > deadline:
            untuned += 1
            continue
        progress(counts.index(problem.tokens), len(counts))
        tuned = table.entries.setdefault(problem.key, {})
        outcome = search(problem, hint=next(reversed(tuned.values()), None))
        tuned[problem.tokens] = outcome.settings
        name = f"{problem.key.replace('=', '').replace(' ', '_')}.{problem.tokens}"
        metrics |= {f"{name}.default_us": outcome.default_us, f"{name}.tuned_us": outcome.tuned_us}
        gains.append(outcome.default_us / outcome.tuned_us)
    table.save(path)
    return {"mean_speedup": statistics.geometric_mean(gains), "untuned": untuned} | metrics


def _problems(target: Target) -> Iterator[Iterator[Problem]]:
    model, slots, load = target.model, target.slots, torch.from_numpy(target.load)
    source = ModelSource(model, RandomWeights(formats=target.formats))
    weights, moe = open_weights(source, torch.device("cuda")), model.moe
    layer, hidden = model.layer_name(0), model.hidden_size

    mlps = [[*map(weights.matrix, moe.expert(layer, hidden, slot))] for slot in range(slots)]
    yield problems.expert_problems(mlps, load, moe.top_k, target.ranks)
    if moe.shared_width:
        shared = [
            weights.matrix(moe.weights(layer, hidden)[role]) for role in ExpertWeights._fields
        ]
        yield problems.mlp_problems(shared)

    projections = {}
    for spec in dict.fromkeys(model.mixers):
        named = spec.weights(layer, hidden)
        for roles, in_terms in zip(MIXERS[type(spec)].PROJECTIONS, (False, True), strict=True):
            parts = [weights.matrix(named[role]) for role in roles]
            projections[sum(part.shape[0] for part in parts), parts[0].shape[1]] = parts, in_terms
        if isinstance(spec, DeltaNetSpec):
            yield problems.delta_net_problems(
                problems.random_delta_weights(
                    spec.key_heads, spec.value_heads, spec.head_size, spec.conv_width
                )
            )
    for parts, in_terms in projections.values():
        if parts[0].name != "bf16":  # cuBLAS has no settings
            yield problems.linear_problems(parts, in_terms)
