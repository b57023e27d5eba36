"""What runs inside a submitit job. It tells the launcher how it goes through a file of events."""

import json
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from bringup.errors import InputError
from bringup.pipeline import rebalancing
from bringup.pipeline.plan import Step
from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Context
from bringup.pipeline.store import locked
from bringup.runtime.config import EngineConfig, Progress

if TYPE_CHECKING:
    from bringup.runtime.engine import Engine

GRACE_SECONDS = 10  # for an interrupted job to stop by itself


@dataclass(frozen=True)
class Job:
    steps: list[Step]
    setup: Setup
    engine: EngineConfig
    events: Path
    launcher_pid: int
    cuda_visible_devices: str | None

    def __call__(self) -> None:
        launcher = self._enter()
        try:
            with ExitStack() as stack:
                engine = cache(lambda: stack.enter_context(self._start_engine()))
                for step in self.steps:
                    self._run(step, engine)
        except Exception as error:
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            self._emit("error", text=f"{kind}{error}")
            raise
        finally:
            if not is_alive(launcher):
                os.killpg(0, signal.SIGKILL)

    def _enter(self) -> psutil.Process:
        launcher = psutil.Process(self.launcher_pid)
        os.setsid()  # whatever the job starts can now be killed as one group
        for number in (signal.SIGINT, signal.SIGTERM):  # submitit would ignore SIGTERM
            signal.signal(number, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        threading.Thread(target=_follow, args=(launcher,), daemon=True).start()
        # submitit's local executor overwrites this with indices, and loses UUIDs and MIG slices.
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        if self.cuda_visible_devices is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.cuda_visible_devices
        self._emit("pid", pid=os.getpid())
        return launcher

    def _run(self, step: Step, engine: Callable[[], "Engine"]) -> None:
        result = step.result
        assert result is not None
        self._emit("start", stage=step.name)
        with locked(result.lock):
            if result.read():  # another launcher made it meanwhile
                self._emit("end", stage=step.name, status="cached")
                return
            try:
                start = time.monotonic()
                context = Context(
                    setup=self.setup,
                    dir=result.begin(),
                    inputs={other.name: other.dir for other in step.inputs},
                    progress=self._progress(step.name),
                    say=partial(self._say, step.name),
                    start_engine=engine,
                )
                metrics = {name: float(value) for name, value in step.stage.run(context).items()}
                precision = {}
                if step.stage.needs == "engine":
                    info = engine().info
                    precision = {"activations": info.activations, "kv_cache": info.kv_dtype}
                    metrics |= rebalancing.report(engine().rounds, self.setup, context.dir)
                    engine().rounds.clear()
                result.publish(metrics, time.monotonic() - start, **precision)
            finally:
                result.discard()
        self._emit("end", stage=step.name, status="done")

    def _start_engine(self) -> "Engine":
        from bringup.runtime.engine import Engine

        config = self.engine
        for source in self.steps[0].inputs:
            config = source.stage.configure(config, source.dir)
        return Engine(config, self._progress("loading the model"))

    def _progress(self, label: str) -> Progress:
        last = 0.0

        def report(done: int, total: int) -> None:
            nonlocal last
            if done == total or time.monotonic() - last > 0.2:
                last = time.monotonic()
                self._emit("progress", label=label, done=int(done), total=int(total))

        return report

    def _say(self, stage: str, text: str) -> None:
        self._emit("say", text=f"{stage}: {text}")

    def _emit(self, kind: str, **details: object) -> None:
        with self.events.open("a") as file:
            file.write(json.dumps({"kind": kind, **details}) + "\n")


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _follow(launcher: psutil.Process) -> None:
    """A launcher that was killed outright cannot stop its job, so the job stops itself."""
    while is_alive(launcher):
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)
