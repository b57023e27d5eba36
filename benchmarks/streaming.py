"""How many streamed tokens a second the engine, the server and `bench`'s client can carry.

The rank has no model. Run from the checkout: `python -m benchmarks.streaming`.
"""

import argparse
import time

import numpy as np

from bringup.pipeline.bench.measure import Target, measure
from bringup.pipeline.bench.workload import Workload
from bringup.runtime.server.app import serving
from tests.fake_rank import VOCAB, fake_engine


def run(workload: Workload, step_ms: float) -> None:
    with fake_engine(pause=step_ms / 1000) as engine:

        async def send() -> dict:
            async with serving(engine, "echo") as url:
                target, rng = Target(url, "echo"), np.random.default_rng(0)
                prompts = workload.random_prompts(VOCAB, rng)
                return await measure(target, workload, prompts, rng, lambda *_: None)

        start = time.process_time()
        result = engine.run(send())
        server_seconds = time.process_time() - start
    tokens = workload.repeats * result["total_output_tokens"]
    print(
        f"step {step_ms:4} ms: {result['output_throughput']:9,.0f} tokens/s, "
        f"spread {result['output_throughput_spread']:4.0%}, "
        f"median TTFT {result['median_ttft_ms']:5.1f} ms, TPOT {result['median_tpot_ms']:5.2f} ms, "
        f"{server_seconds / tokens * 1e6:4.1f} us of the server's CPU a token"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "step_ms", nargs="*", type=float, default=[8, 2, 0], help="the rank's pause"
    )
    for step_ms in parser.parse_args().step_ms:
        run(Workload(), step_ms)


if __name__ == "__main__":
    main()
