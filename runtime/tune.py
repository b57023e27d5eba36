"""What there is to tune for a model, as a tuning worker loads it onto its GPU."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch

from bringup.kernels import problems
from bringup.kernels.foreign import Shard
from bringup.kernels.foreign import problems as foreign
from bringup.kernels.launch import TRITON
from bringup.kernels.timer import GpuTimer, Problem
from bringup.runtime.architecture import Architecture, DeltaNetSpec
from bringup.runtime.config import ModelSource, RandomWeights
from bringup.runtime.layers.block import MIXERS
from bringup.runtime.tuner.worker import Loaded, Survey
from bringup.runtime.weights import open_weights


@dataclass(frozen=True)
class Target:
    model: Architecture
    formats: Mapping[str, str]
    slots: int  # on one rank
    ranks: int
    load: np.ndarray  # [layers, experts] tokens routed


def load_native(target: Target, file: str) -> Loaded:
    return _loaded(chain.from_iterable(_problems(target)), file)


def load_foreign(engine: str, shard: Shard, load: list[list[int]]) -> Loaded:
    kernel = foreign.KERNELS[engine](shard)
    made = foreign.expert_problems(engine, kernel, shard, torch.tensor(load))
    return _loaded(made, kernel.file())


def _loaded(made: Iterator[Problem], file: str) -> Loaded:
    torch.manual_seed(0)  # so that every worker has the same inputs
    gpu = torch.cuda.get_device_properties()
    timers = {each.case[:2]: GpuTimer(each, gpu.shared_memory_per_block_optin) for each in made}
    return Survey(gpu.name, TRITON, file, [each.problem.case for each in timers.values()]), timers


def _problems(target: Target) -> Iterator[Iterator[Problem]]:
    model, slots, load = target.model, target.slots, torch.from_numpy(target.load)
    source = ModelSource(model, RandomWeights(formats=target.formats))
    weights, moe = open_weights(source, torch.device(problems.DEVICE)), model.moe
    layer, hidden = model.layer_name(0), model.hidden_size

    mlps = [[*map(weights.matrix, moe.expert(layer, hidden, slot))] for slot in range(slots)]
    yield problems.expert_problems(mlps, load, moe.top_k, target.ranks)
    if moe.shared_width:
        shared = moe.mlp(layer, moe.names.shared, hidden, moe.shared_width)
        yield problems.mlp_problems([*map(weights.matrix, shared)])
    if model.dense_layers:
        yield problems.mlp_problems([*map(weights.matrix, model.dense_mlp(0))])

    projections = {}
    for spec in dict.fromkeys(model.mixers):
        named = spec.weights(layer, hidden)
        for roles in MIXERS[type(spec)].PROJECTIONS:
            parts, in_terms = [weights.matrix(named[role]) for role in roles], "out" in roles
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
