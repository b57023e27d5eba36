"""Finds launch settings for every op of a model that has some."""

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
    target: Target, token_counts: Collection[int], path: Path, progress: Progress
) -> dict[str, float]:
    """Writes the table, and returns default and tuned times."""
    torch.manual_seed(0)
    ops = list(_problems(target))
    table = Table(gpu=torch.cuda.get_device_name(), triton=version("triton"))
    metrics, gains = {}, []
    for done, op in enumerate(ops):
        winner = None
        for index, problem in enumerate(p for p in op if p.tokens in token_counts):
            winner, default_us, tuned_us = search(problem, winner)
            table.entries.setdefault(problem.key, {})[problem.tokens] = winner
            name = problem.key.replace("=", "").replace(" ", "_")
            metrics[f"{name}.{problem.tokens}.default_us"] = default_us
            metrics[f"{name}.{problem.tokens}.tuned_us"] = tuned_us
            gains.append(default_us / tuned_us)
            progress(done * len(token_counts) + index + 1, len(ops) * len(token_counts))
    table.save(path)
    return {"mean_speedup": float(np.exp(np.log(gains).mean()))} | metrics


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
