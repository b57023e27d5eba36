"""Compiles a model's kernels for a GPU that is not there: `python -m tests.kernels.compile_all 90`.

Prints each kernel's name and shared memory as JSON.
"""

import json
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import KernelInterface

from benchmarks.virtual_ranks import loopback
from bringup.kernels.all_to_all import Sizes
from bringup.kernels.formats import FORMATS
from bringup.kernels.gpu_ops import gpu_ops
from bringup.kernels.launch import compile_only
from bringup.kernels.table import Table
from bringup.runtime.cache import Capacity
from bringup.runtime.eplb.placement import Placement
from bringup.runtime.inputs import Shape
from bringup.runtime.layers.builder import Builder
from bringup.runtime.model import Model
from bringup.runtime.models import describe
from bringup.runtime.parallel.exchange import Exchange
from bringup.runtime.parallel.one_sided import OneSided
from bringup.runtime.runner import Runner
from bringup.runtime.scheduler import Plan
from tests.checkpoints import DEEPSEEK_V3, GPT_OSS_20B, qwen3_5_config

META = torch.device("meta")


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class AbsentWeights:
    def __init__(self, formats):
        self.formats, self.made = formats, {}

    def tensor(self, weight):
        return torch.empty(weight.shape, dtype=torch.bfloat16, device=META)

    def matrix(self, weight):
        key = self.formats.get(weight.kind, "bf16"), weight.shape
        if key not in self.made:
            self.made[key] = FORMATS[key[0]].quantize(self.tensor(weight))
        return self.made[key]


def launch_everything():
    """Every format on one rank, and two of them on four ranks that count their load."""
    shapes = Shape(1, 1, 0, 0, 1), Shape(128, 128, 0, 0, 128), Shape(4096, 128, 8, 72, 128)
    qwen = describe(qwen3_5_config(2048, 4, 16, 32, experts=256, top_k=8, width=512))
    qwen = replace(qwen, mixers=qwen.mixers[2:])  # one layer of each kind
    for name in FORMATS:
        launch_steps(runner_of(qwen, name, "bf16" if name == "bf16" else "fp8", 1), shapes)
    for name in "fp8", "nvfp4":
        launch_steps(runner_of(qwen, name, "fp8", 4), shapes[1:2])
    launch_steps(runner_of(describe(GPT_OSS_20B).first_layers(2), "mxfp4", "bf16", 1), shapes[2:])
    deepseek = replace(describe(DEEPSEEK_V3), dense_layers=1).first_layers(2)
    launch_steps(runner_of(deepseek, "fp8", "fp8", 1), shapes[2:])


def runner_of(model, experts, projections, ranks):
    placement = Placement.in_order(model.layers, model.moe.experts, ranks)
    exchange = Exchange(placement)
    if ranks > 1:
        exchange = OneSided(placement, 0, loopback(Sizes(128, ranks, 64, 8, 2048), META))
    weights = AbsentWeights({"expert": experts, "projection": projections})
    ops = gpu_ops(Table())
    build = Builder(model, weights, ops, exchange, META, torch.bfloat16, 64, ranks > 1)
    return Runner(Model(build, lambda done, total: None), Capacity(128, 128), 64)


def launch_steps(runner, shapes):
    for shape in shapes:
        runner.forward(runner.encode(Plan([], []), shape).to(META), shape, shape)


def defined_kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith("bringup.kernels")]
    found = {v for m in modules for v in vars(m).values() if isinstance(v, KernelInterface)}
    return [kernel for kernel in found if "PDL" in kernel.arg_names[1:]]


def variants(kernel):
    return [each for cache, *_ in kernel.device_caches.values() for each in cache.values()]


def main(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    with compile_only():
        launch_everything()


if __name__ == "__main__":
    main(int(sys.argv[1]))
    shared = {k.__name__: [each.metadata.shared for each in variants(k)] for k in defined_kernels()}
    print(json.dumps(shared))
