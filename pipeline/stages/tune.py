"""Search launch settings for this GPU, shape and format: our kernels', or another engine's."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bringup.errors import InputError, require_at_least, require_choice
from bringup.kernels.foreign import MODULES
from bringup.kernels.table import TOKEN_COUNTS
from bringup.pipeline.engines.tuning import installed_kernel, shard_of
from bringup.pipeline.machine import visible_gpus
from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Context, Metrics, Stage
from bringup.runtime.config import EngineConfig

if TYPE_CHECKING:
    from bringup.runtime.tuner.worker import Loader, Worker

TABLE, JOURNAL = "launch_table.json", "journal.jsonl"


@dataclass(frozen=True)
class Tune(Stage):
    needs = "device"
    measures = True
    reads_weights = False
    resumable = True
    version = 2
    headline = ("mean_speedup", "untuned", "skipped")

    target: str = "native"  # or an engine whose expert kernel to tune
    tokens: list[int] = field(default_factory=lambda: list(TOKEN_COUNTS))  # others keep defaults
    budget_minutes: float = 3.5
    hang_seconds: float = 30.0  # that one candidate may take to compile, or to run
    tp: int | None = None  # GPUs that split each expert, in that engine
    ep: int | None = None  # groups that it deals the experts into
    python: str | None = None  # of the environment that has that engine; by default, ours

    def skip(self, setup: Setup) -> str | None:
        if self.target != "native":
            return None
        if (name := setup.engine.name) != "native":
            return "it tunes our kernels" + f"; tune.target={name} tunes theirs" * (name in MODULES)
        if setup.engine.launch_table != "shipped":
            return f"engine.launch_table={setup.engine.launch_table} takes its place"
        return None if setup.device == "cuda" else "the ranks are on CPU, and tuning needs a GPU"

    def check(self, setup: Setup) -> None:
        require_choice("tune.target", self.target, "native", *MODULES)
        for name in "budget_minutes", "hang_seconds":
            if not getattr(self, name) > 0:
                raise InputError(f"tune.{name}={getattr(self, name)} must be above 0")
        if not self.tokens or not set(self.tokens) <= set(TOKEN_COUNTS):
            raise InputError(f"tune.tokens={self.tokens} must be some of {list(TOKEN_COUNTS)}")
        if self.target == "native":
            for name in "tp", "ep", "python":
                if getattr(self, name) is not None:
                    raise InputError(f"tune.{name} needs tune.target={' or '.join(MODULES)}")
            return
        if setup.engine.name not in ("native", self.target):
            raise InputError(f"engine={setup.engine.name} cannot use tune.target={self.target}")
        if setup.engine.tuned:
            raise InputError(f"give tune.target={self.target} or engine.tuned, not both")
        require_at_least(1, "tune.", self, "tp", "ep")
        shard_of(setup, self.target, self.tp, self.ep)
        if setup.device != "cuda":
            raise InputError(f"tune.target={self.target} needs a GPU")
        if setup.is_local:
            installed_kernel(self.target, self._python)

    def inputs(self, setup: Setup) -> tuple[str, ...]:
        return ("record",)

    def depends_on(self, setup: Setup) -> object:
        if self.target == "native":
            return setup.formats, setup.slots_per_rank, setup.ranks
        kernel = None
        with suppress(InputError):  # on SLURM, perhaps only the job sees it
            kernel = installed_kernel(self.target, self._python)
        return shard_of(setup, self.target, self.tp, self.ep), kernel

    def run(self, context: Context) -> Metrics:
        from bringup.pipeline import tuning_report
        from bringup.runtime.tuner import files, schedule
        from bringup.runtime.tuner.worker import OutOfTime

        if self.target != "native":
            installed_kernel(self.target, self._python)
        gpus = visible_gpus()
        alike = [gpu.id for gpu in gpus if gpu.name == gpus[0].name]
        results, journal = None, context.dir / JOURNAL
        record = context.inputs["record"]
        with self.workers(context.setup, record, alike) as workers, suppress(OutOfTime):
            results = schedule.tune(workers, set(self.tokens), journal, context.progress)
        if not (results and results.found):
            raise InputError(f"no search ended within tune.budget_minutes={self.budget_minutes}")
        files.write(results, self.target, context.dir)
        if kinds := Counter(each.kind for each in results.skipped):
            counts = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
            context.say(f"skipped candidates: {counts}. See {JOURNAL}")
        if results.untuned:
            context.say(f"out of time: {len(results.untuned)} searches keep the default settings")
        if self.target not in ("native", context.setup.engine.name):
            context.say(f"the file is for {self.target}, and our own engine does not use it")
        return tuning_report.report(results, context.dir) | {"gpus": len(alike)}

    @contextmanager
    def workers(self, setup: Setup, record: Path, gpus: Sequence[str]) -> Iterator[list["Worker"]]:
        """One for each GPU, within the budget."""
        from bringup.runtime.tuner.worker import Limits, Worker

        if not gpus:
            raise InputError("tuning needs a GPU, and nvidia-smi shows its job none")
        limits = Limits(60 * self.budget_minutes, self.hang_seconds)
        load, workers = self._loader(setup, record), []
        with ExitStack() as stack:
            for gpu in gpus:
                workers.append(Worker(load, gpu, limits, self._python))
                stack.callback(workers[-1].stop)
            yield workers

    def configure(self, engine: EngineConfig, result: Path) -> EngineConfig:
        if self.target != "native":
            return engine
        return replace(engine, launch_table=str(result / TABLE))

    @property
    def _python(self) -> str | None:
        return self.python and os.path.expanduser(self.python)  # noqa: PTH111, as `./` must stay

    def _loader(self, setup: Setup, record: Path) -> "Loader":
        from bringup.runtime.tune import Target, load_foreign, load_native

        load = json.loads((record / "load.json").read_text())["logical_count"]
        load = load[setup.architecture.dense_layers :]
        if self.target != "native":
            shard = shard_of(setup, self.target, self.tp, self.ep)
            return partial(load_foreign, self.target, shard, load)
        shape = setup.architecture, setup.formats, setup.slots_per_rank, setup.ranks
        return partial(load_native, Target(*shape, np.array(load)), TABLE)
