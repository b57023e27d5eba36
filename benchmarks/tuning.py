"""Checks a result of `tune` on the GPU: `python -m benchmarks.tuning CHECK OVERRIDE...`.

The overrides are those of the launch that made the result. The status is 1 if the check fails.

exhaustive  The experts' winner is within 3% of the best of their whole space, at `--tokens`.
vllm        vLLM's loader takes our file, which is within 2% of its own at every token count.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from itertools import batched, product
from pathlib import Path

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore

from bringup.kernels.foreign import FORMATS, MODULES
from bringup.kernels.search import GLANCE, REPLAYS, Case, Timer, in_turns
from bringup.kernels.table import Settings, Table
from bringup.pipeline.config import parse, schema
from bringup.pipeline.engines.tuning import shard_of
from bringup.pipeline.plan import Plan, Step, make_plan
from bringup.pipeline.stages.tune import TABLE
from bringup.pipeline.store import Store
from bringup.runtime.tuner.guard import GuardedTimer
from bringup.runtime.tuner.journal import Journal
from bringup.runtime.tuner.worker import Survey

FINALISTS = 30  # the fastest at a glance, which are timed in full
Rival = Callable[[Case, Timer], Settings]


def best_of_all(case: Case, timer: Timer) -> Settings:
    every = (dict(zip(case.space, point, strict=True)) for point in product(*case.space.values()))
    # Neighbours in that order share kernels, so only large batches keep the cores compiling.
    fitting = [each for batch in batched(every, 512) for each in timer.prepare(list(batch))]
    finalists = sorted(fitting, key=lambda each: timer.time(each, GLANCE))[:FINALISTS]
    return min(filter(timer.is_right, finalists), key=lambda each: timer.time(each, REPLAYS))


def compare(timers: Iterable[GuardedTimer], ours: dict[int, Settings], rival: Rival) -> float:
    """Prints a row for each token count, and returns the worst of our time over the rival's."""
    print("| Tokens | Default, us | Ours, us | Rival, us | Ours over rival | Ours | Rival |")
    print("|---" * 7 + "|")
    ratios = []
    for timer in timers:
        case = timer.case
        contenders = [case.default, ours[case.tokens], rival(case, timer)]
        timer.prepare(contenders)
        times = [statistics.median(each) for each in in_turns(timer, contenders)]
        if times[2] == float("inf"):
            sys.exit(f"the rival does not run: {timer.journal.why_skipped(case, contenders[2])}")
        ratios.append(times[1] / times[2])
        settings = (" ".join(str(each[name]) for name in case.space) for each in contenders[1:])
        cells = case.tokens, *(f"{us:.1f}" for us in times), f"{ratios[-1]:.3f}", *settings
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    return max(ratios)


def exhaustive(plan: Plan, step: Step, counts: Sequence[int]) -> bool:
    with experts_timers(plan, step) as (survey, timers):
        if survey.file == TABLE:
            ours = Table.load(step.dir / TABLE).entries[timers[0].case.key]
        else:
            ours = read_counts(step.dir / survey.file)
        chosen = [timer for timer in timers if timer.case.tokens in counts]
        return compare(chosen, ours, best_of_all) <= 1.03


def vllm(plan: Plan, step: Step) -> bool:
    if step.stage.target != "vllm":
        sys.exit("this check needs tune.target=vllm")
    os.environ["VLLM_TUNED_CONFIG_FOLDER"] = str(step.dir)
    with experts_timers(plan, step) as (survey, timers):
        moe, ours = import_module(MODULES["vllm"]), read_counts(step.dir / survey.file)
        shard = shard_of(plan.setup, "vllm", step.stage.tp, step.stage.ep)
        sizes = shard.slots, shard.width, FORMATS[shard.format], *(shard.block or ())
        loaded = moe.get_moe_configs(*sizes) == ours
        print(f"vLLM's loader {'takes' if loaded else 'does NOT take'} {survey.file}")
        if not (file := Path(moe.__file__).with_name("configs") / survey.file).exists():
            sys.exit("vLLM ships no file for this shape and GPU; `tune` compares with its defaults")
        shipped = read_counts(file)

        def nearest(case: Case, timer: Timer) -> Settings:
            return shipped[min(shipped, key=lambda count: abs(count - case.tokens))]

        return compare(timers, ours, nearest) <= 1.02 and loaded


@contextmanager
def experts_timers(plan: Plan, step: Step) -> Iterator[tuple[Survey, list[GuardedTimer]]]:
    """For each token count, on the inputs that `tune` had."""
    stage, (record,) = replace(step.stage, budget_minutes=120), step.inputs
    with (
        stage.workers(plan.setup, record.dir, [plan.gpus[0].id]) as (worker,),
        tempfile.TemporaryDirectory() as scratch,
    ):
        survey = worker.survey()
        journal = Journal(Path(scratch, "journal"), survey.gpu, survey.triton)
        cases = [case for case in survey.cases if case.key == survey.cases[0].key]
        print(f"{cases[0].key}, on {survey.gpu} with Triton {survey.triton}")
        yield survey, [GuardedTimer(case, worker, journal) for case in cases]
        print(f"{len(journal.skipped)} candidates failed")


def read_counts(file: Path) -> dict[int, Settings]:
    return {int(key): each for key, each in json.loads(file.read_text()).items() if key.isdigit()}


def tuned(overrides: Sequence[str]) -> tuple[Plan, Step]:
    ConfigStore.instance().store("schema", schema())
    with initialize_config_module("bringup.conf", version_base="1.3"):
        config = parse(compose("config", [*overrides, "stages=[tune]"]))
    plan = make_plan(config, Store(Path(config.workdir).resolve(), read_only=True), "benchmark")
    if (step := plan.steps[-1]).status != "cached":
        sys.exit("there is no result: first launch 'stages=[tune]' with the same overrides")
    return plan, step


def main() -> int:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("check", choices=("exhaustive", "vllm"))
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--tokens", nargs="+", type=int, default=(1, 128, 2048))
    args = parser.parse_args()
    result = tuned(args.overrides)
    passed = vllm(*result) if args.check == "vllm" else exhaustive(*result, args.tokens)
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
