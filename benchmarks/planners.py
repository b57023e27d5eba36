"""Our planner beside vLLM's, on a recorded load: `python -m benchmarks.planners LOAD.json`.

Needs no GPU. Without vLLM, ours runs alone. The file holds SGLang's `logical_count`, as `record`'s
load.json does.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from bringup.runtime.eplb.placement import Placement
from bringup.runtime.eplb.planner import balance, default_slots, plan, replan
from bringup.runtime.eplb.reading import read_sglang


def vllm_plan(
    load: np.ndarray, slots: int, ranks: int, nodes: int = 1, groups: int | None = None
) -> Placement:
    from vllm.distributed.eplb.policy.abstract import EplbStats
    from vllm.distributed.eplb.policy.default import DefaultEplbPolicy

    stats = EplbStats(torch.from_numpy(load), slots, groups or load.shape[1], nodes, ranks)
    return Placement(DefaultEplbPolicy().rebalance_experts(stats).numpy(), ranks, nodes, groups)


def vllm_replan(load: np.ndarray, live: Placement) -> Placement:
    """vLLM plans afresh, then keeps the slots of the experts that happen to stay on their rank."""
    from vllm.distributed.eplb.policy.default import DefaultEplbPolicy

    fresh = vllm_plan(load, live.experts.shape[1], live.ranks, live.nodes, live.groups)
    kept = DefaultEplbPolicy.preserve_intragpu_slots(fresh.experts, live.ranks, live.experts)
    return Placement(kept, live.ranks)


def drifted(load: np.ndarray, distance: float) -> np.ndarray:
    """Lognormal noise, scaled to this total-variation distance in the mean layer."""
    noise = np.random.default_rng(0).standard_normal(load.shape)
    low, high = 0.0, 8.0
    for _ in range(30):
        sigma = (low + high) / 2
        moved = load * np.exp(sigma * noise)
        moved *= load.sum(1, keepdims=True) / moved.sum(1, keepdims=True)
        reached = (np.abs(moved - load).sum(1) / load.sum(1)).mean() / 2
        low, high = (sigma, high) if reached < distance else (low, sigma)
    return moved


def timed(call: Callable[[], Placement], repeats: int) -> tuple[Placement, float]:
    """The result, and the least CPU time in milliseconds."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = call()
        times.append(time.process_time() - start)
    return result, 1000 * min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("load", type=Path)
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 8, 32, 64])
    parser.add_argument("--slots", type=int, help="by default, an eighth more than the experts")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--groups", type=int)
    parser.add_argument("--layers", type=int, default=60, help="the file's are repeated to fill")
    parser.add_argument("--drift", type=float, default=0.03)
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()

    counts = np.array(read_sglang(args.load)["logical_count"], float)
    counts = counts.reshape(-1, *counts.shape[-2:]).sum(0)  # over the steps, if it has any
    counts = counts[counts.any(1)]  # dense layers have rows of zeros
    load = counts[np.arange(args.layers) % len(counts)]
    later = drifted(load, args.drift)
    planners = [("vLLM", vllm_plan, vllm_replan), ("ours", plan, replan)]
    if not find_spec("vllm"):
        print("vLLM is not installed, so ours runs alone")
        del planners[0]
    print("ranks slots planner no-EPLB | scratch: balance     ms | drifted: balance  moved     ms")
    for ranks in args.ranks:
        slots = args.slots or default_slots(load.shape[1], ranks, spares=True)
        none = balance(load, Placement.in_order(*load.shape, ranks)).mean()
        for name, first, again in planners:
            call = partial(first, load, slots, ranks, args.nodes, args.groups)
            live, plan_ms = timed(call, args.repeats)
            new, replan_ms = timed(partial(again, later, live), args.repeats)
            print(
                f"{ranks:5} {slots:5} {name:>7} {none:7.3f} | "
                f"{balance(load, live).mean():16.4f} {plan_ms:6.1f} | "
                f"{balance(later, new).mean():16.4f} {(new.experts != live.experts).mean():6.2%} "
                f"{replan_ms:6.1f}"
            )


if __name__ == "__main__":
    main()
