"""One rank's share of Qwen3.5-397B in NVFP4, alone on one GPU, with seeded weights.

    python -m benchmarks.rank_share step         # all its layers: memory, and a decode step
    python -m benchmarks.rank_share layer LOAD   # one layer's experts, for each rank in turn

No link is measured. In `step`, the routes that the rank sends to its peers come back as theirs.
"""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

from benchmarks.virtual_ranks import loopback
from bringup.kernels import problems
from bringup.kernels.all_to_all import Sizes
from bringup.kernels.gpu_ops import gpu_ops
from bringup.kernels.launch import compile_only
from bringup.kernels.route import Routes
from bringup.kernels.sizes import PAGE
from bringup.kernels.table import Table
from bringup.kernels.timing import microseconds
from bringup.runtime.architecture import Architecture
from bringup.runtime.cache import Capacity
from bringup.runtime.config import ModelSource, RandomWeights
from bringup.runtime.eplb.placement import Placement
from bringup.runtime.eplb.planner import default_slots, plan
from bringup.runtime.eplb.reading import read_sglang
from bringup.runtime.eplb.replicas import replica_tables
from bringup.runtime.inputs import Shape
from bringup.runtime.layers.builder import Builder
from bringup.runtime.model import Model
from bringup.runtime.models import describe
from bringup.runtime.parallel.one_sided import OneSided
from bringup.runtime.request import Request, Sampling
from bringup.runtime.runner import Runner
from bringup.runtime.scheduler import Scheduler
from bringup.runtime.weights import Weights, open_weights
from tests.checkpoints import QWEN_397B

GPU, DTYPE, OPS = torch.device("cuda"), torch.bfloat16, gpu_ops(Table())
SEQUENCES, CONTEXT = (1, 32, 128), 256  # on each rank
TOKENS = 32, 128, 512, 2048, 4096, 8192, 32768  # of all ranks


def step(sizes: Architecture, weights: Weights, ranks: int) -> None:
    slots = default_slots(sizes.moe.experts, ranks, spares=True)
    placement = plan(np.ones((len(sizes.moe_layers), sizes.moe.experts)), slots, ranks)
    link = loopback(Sizes(8192, ranks, slots // ranks, sizes.moe.top_k, sizes.hidden_size), "cuda")
    build = Builder(sizes, weights, OPS, OneSided(placement, 0, link), GPU, DTYPE, 1024, True)
    before = torch.cuda.memory_allocated()
    model = Model(build, lambda done, total: None)
    loaded, capacity = torch.cuda.memory_allocated(), Capacity(128, 128 * (CONTEXT // PAGE + 2))
    runner = Runner(model, capacity, 1024)
    parts = before, loaded - before, torch.cuda.memory_allocated() - loaded
    print("GiB: mailbox {:.2f}, weights {:.2f}, caches {:.2f}".format(*(n / 2**30 for n in parts)))

    rng, moes = np.random.default_rng(0), model.moes
    for count in SEQUENCES:
        scheduler = Scheduler(capacity, 2048)
        for number in range(count):
            prompt = rng.integers(sizes.vocab_size, size=CONTEXT).tolist()
            scheduler.add(Request(number, prompt, Sampling(64, temperature=1.0, top_k=20)))
        while (planned := scheduler.plan()).prefills:
            tokens = runner.run(planned, Shape.of(planned)).read()[1]
            scheduler.settle(planned.sampled, tokens)
        # One step for each place in DeltaNet's journal, so that its fold counts in proportion.
        plans, shape = [planned, *(scheduler.plan() for _ in range(7))], Shape.of(planned)
        calls = [
            partial(runner.forward, runner.encode(p, shape).cuda(), shape, shape) for p in plans
        ]
        counting, active = microseconds(calls, replays=3), int(calls[0]()[0]) / len(moes)
        routers = [moe.router for moe in moes]
        for moe in moes:
            moe.router = moe.router._replace(load=None)
        plain = microseconds(calls, replays=3)
        for moe, router in zip(moes, routers, strict=True):
            moe.router = router
        print(
            f"{count:4} sequences: {counting / 1000:.3f} ms a step, {plain / 1000:.3f} without"
            f" counting load; {active:.0f} of {slots // ranks} slots active"
        )
    link.check()


def layer(sizes: Architecture, weights: Weights, ranks: int, load: np.ndarray) -> None:
    """load: [layers, experts]. Prints the slowest rank's time, as a mean over those layers."""
    moe, hidden = sizes.moe, sizes.hidden_size

    def draw(tokens: int) -> list[Routes]:
        return [problems.draw_routes(torch.from_numpy(row), tokens, moe.top_k) for row in load]

    # A token takes no expert twice, so drawn routes are flatter than the load they come from.
    recorded = [each.slots.flatten().bincount(minlength=moe.experts) for each in draw(65536)]
    slots = default_slots(moe.experts, ranks, spares=True)
    static = plan(torch.stack(recorded).cpu().numpy(), slots, ranks)
    none = Placement.in_order(len(load), moe.experts, ranks)
    mlp = [*map(weights.matrix, moe.expert(sizes.layer_name(0), hidden, 0))]
    held = {p: OPS.pack_experts([mlp] * p.slots_per_rank, DTYPE) for p in (none, static)}
    choices = (none, False), (static, False), (static, True)
    print(f"{ranks} ranks, us: tokens   no EPLB  first replica  in turns")
    for tokens in TOKENS:
        x = problems.activations(tokens, hidden, fp8=False)
        times = np.empty((len(choices), len(load), ranks))
        for row, routes in enumerate(draw(tokens)):
            # The choices take turns, since the GPU's clock drifts under load.
            for rank, choice in product(range(ranks), range(len(choices))):
                placement, in_turns = choices[choice]
                share = _share(routes, placement, row, rank, in_turns)
                call = partial(OPS.experts, x, share, held[placement])
                with compile_only():
                    call()
                times[choice, row, rank] = microseconds([call], replays=3)
        print("{:19} {:9.1f} {:14.1f} {:9.1f}".format(tokens, *times.max(2).mean(1)))


def _share(routes: Routes, placement: Placement, row: int, rank: int, in_turns: bool) -> Routes:
    ranks, own = placement.ranks, placement.slots_per_rank
    tables = replica_tables(placement.experts[row], ranks)
    replicas, counts = (torch.from_numpy(table).to(GPU) for table in tables)
    turns = torch.arange(len(routes.slots), device=GPU)[:, None] * in_turns
    slots = replicas[routes.slots, turns % counts[routes.slots]]
    rotated = routes._replace(slots=(slots - rank * own) % (ranks * own))
    return problems.own_routes(rotated, own, ranks)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("step", "layer"))
    parser.add_argument("load", nargs="?", type=Path, help="JSON with `logical_count`, 512 wide")
    parser.add_argument("--ranks", type=int, nargs="+", default=[4])
    parser.add_argument("--layers", type=int, help="default: all 60 for step, and 8 of the load")
    args = parser.parse_args()
    if args.what == "layer" and not args.load:
        parser.error("layer needs a load file")
    torch.manual_seed(0)
    sizes = describe(QWEN_397B)
    weights = open_weights(ModelSource(sizes, RandomWeights(formats={"expert": "nvfp4"})), GPU)
    print(torch.cuda.get_device_name())
    for ranks in args.ranks:
        if args.what == "step":
            step(sizes.first_layers(args.layers or sizes.layers), weights, ranks)
        else:
            load = np.array(read_sglang(args.load)["logical_count"])
            load = load.reshape(-1, *load.shape[-2:]).sum(0)
            layer(sizes, weights, ranks, load[:: max(len(load) // (args.layers or 8), 1)])


if __name__ == "__main__":
    main()
