"""Finds launch settings for every op of a model that has some."""

from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from bringup.kernels import problems
from bringup.kernels.search import Problem, search
from bringup.kernels.table import TOKEN_COUNTS, Table
from bringup.runtime.architecture import Architecture, DeltaNetSpec, ExpertWeights
from bringup.runtime.config import ModelSource, Progress, RandomWeights
from bringup.runtime.layers.block import MIXERS
from bringup.runtime.layers.delta_net import delta_weights
from bringup.runtime.weights import open_weights


@torch.inference_mode()
def tune(
    model: Architecture,
    formats: Mapping[str, str],
    slots: int,
    load: np.ndarray,
    path: Path,
    progress: Progress,
) -> dict[str, float]:
    """Writes the table for a rank with this many slots. load: [layers, experts] tokens routed."""
    torch.manual_seed(0)
    ops = list(_problems(model, formats, slots, torch.from_numpy(load)))
    table = Table(gpu=torch.cuda.get_device_name(), triton=version("triton"))
    metrics, gains = {}, []
    for done, op in enumerate(ops):
        winner = None
        for index, problem in enumerate(op):
            winner, default_us, tuned_us = search(problem, winner)
            table.entries.setdefault(problem.key, {})[problem.tokens] = winner
            name = problem.key.replace("=", "").replace(" ", "_")
            metrics[f"{name}.{problem.tokens}.default_us"] = default_us
            metrics[f"{name}.{problem.tokens}.tuned_us"] = tuned_us
            gains.append(default_us / tuned_us)
            progress(done * len(TOKEN_COUNTS) + index + 1, len(ops) * len(TOKEN_COUNTS))
    table.save(path)
    return {"mean_speedup": float(np.exp(np.log(gains).mean()))} | metrics


def _problems(
    model: Architecture, formats: Mapping[str, str], slots: int, load: torch.Tensor
) -> Iterator[Iterator[Problem]]:
    source = ModelSource(model, RandomWeights(formats=formats))
    weights, moe = open_weights(source, torch.device("cuda")), model.moe
    layer, hidden = model.layer_name(0), model.hidden_size

    mlps = [[*map(weights.matrix, moe.expert(layer, hidden, slot))] for slot in range(slots)]
    yield problems.expert_problems(mlps, load, moe.top_k)
    if moe.shared_width:
        shared = [
            weights.matrix(moe.weights(layer, hidden)[role]) for role in ExpertWeights._fields
        ]
        yield problems.expert_problems([shared], torch.ones(1, 1), top_k=1)

    projections = {}
    for spec in dict.fromkeys(model.mixers):
        named = spec.weights(layer, hidden)
        for roles in MIXERS[type(spec)].PROJECTIONS:
            parts = [weights.matrix(named[role]) for role in roles]
            projections[sum(part.shape[0] for part in parts), parts[0].shape[1]] = parts
        if isinstance(spec, DeltaNetSpec):
            yield problems.delta_net_problems(delta_weights(spec, named, weights, model.norm_eps))
    for parts in projections.values():
        if parts[0].name != "bf16":  # cuBLAS has no settings
            yield problems.linear_problems(parts)
