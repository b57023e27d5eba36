"""One more run of a workload, with a few steps of the first rank under torch's profiler."""

import csv
from collections.abc import Awaitable, Callable
from pathlib import Path

from bringup.pipeline.stage import Context, Metrics
from bringup.runtime.engine import Engine
from bringup.runtime.request import Cost, Profile

TRACE, TABLE = "profile.trace.json.gz", "profile.csv"


async def profile(
    context: Context, run: Callable[[], Awaitable[object]], output_tokens: int
) -> Metrics:
    engine = context.engine
    assert isinstance(engine, Engine)
    # A third of the way in, the batch is full, and waves of equal requests are not turning over.
    await engine.start_profile(output_tokens // (3 * engine.config.ranks))
    await run()
    if (found := await engine.finish_profile(context.dir / TRACE)) is None:
        context.say("no profile: the run has too few steps; raise bench.output_tokens")
        return {}
    _write_table(found, context.dir / TABLE)
    return {
        "profile/step_us": found.whole.us / found.whole.calls,
        "profile/share_of_floor": found.share_of_floor(found.whole),
        "profile/read_gb_per_s": found.bytes_per_us / 1000,
    }


def _write_table(found: Profile, path: Path) -> None:
    steps = found.whole.calls
    idle = Cost("between kernels", 0, found.whole.us - sum(k.us for k in found.kernels), 0)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(("kernel", "calls", "us", "share_of_step", "megabytes", "share_of_floor"))
        for cost in found.whole, *found.kernels, idle:
            row = [cost.calls / steps, cost.us / steps, cost.us / found.whole.us]
            if cost.read and cost.us:
                row += [cost.read / steps / 1e6, found.share_of_floor(cost)]
            table.writerow([cost.name, *(round(x, 3) for x in row), *[""] * (5 - len(row))])
