"""What runs inside a submitit job. It tells the launcher how it goes through a file of events."""

import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from bringup.errors import InputError
from bringup.pipeline import rebalancing
from bringup.pipeline.machine import environment, visible_gpus
from bringup.pipeline.plan import Step
from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Context
from bringup.pipeline.store import Manifest, Store, locked, writing
from bringup.runtime.config import EngineConfig, Progress

if TYPE_CHECKING:
    from bringup.pipeline.engines.external import External
    from bringup.runtime.engine import Engine

EVENTS = "events.jsonl"
GRACE_SECONDS = 10  # for an interrupted job to stop by itself


@dataclass(frozen=True)
class Job:
    steps: list[Step]
    setup: Setup
    engine: EngineConfig
    folder: Path
    launcher_pid: int | None = None  # of a local job
    devices: str = ""  # a local job's CUDA_VISIBLE_DEVICES

    def __call__(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):  # submitit would ignore SIGTERM
            signal.signal(number, signal.default_int_handler)
        with ExitStack() as stack:
            if self.launcher_pid:
                self._tie_to(psutil.Process(self.launcher_pid), stack)
            elif self.engine.nodes > 1 and self.steps[0].stage.needs == "engine":
                self._shared.mkdir(mode=0o700, exist_ok=True)
                if node := int(os.environ["SLURM_PROCID"]):
                    from bringup.runtime.remote import host_ranks

                    return host_ranks(self.engine, node, self._shared, self._over.exists)
                stack.callback(self._over.touch)
            self._emit("pid", pid=os.getpid(), restarts=self._restarts)
            self._run_all()

    @property
    def _restarts(self) -> int:
        return 0 if self.launcher_pid else int(os.environ.get("SLURM_RESTART_COUNT", 0))

    @property
    def _shared(self) -> Path:
        return self.folder / f"nodes-{self._restarts}"

    @property
    def _over(self) -> Path:
        return self._shared / "over"

    def _tie_to(self, launcher: psutil.Process, stack: ExitStack) -> None:
        os.setsid()  # whatever the job starts can now be killed as one group
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        threading.Thread(target=_follow, args=(launcher,), daemon=True).start()
        stack.callback(lambda: None if is_alive(launcher) else os.killpg(0, signal.SIGKILL))
        # submitit's local executor takes only indices, whose order is not CUDA's.
        os.environ["CUDA_VISIBLE_DEVICES"] = self.devices

    def _run_all(self) -> None:
        try:
            with ExitStack() as stack:
                engine = cache(lambda: stack.enter_context(self._start_engine()))
                for step in self._in_turn():
                    with writing(step.dir.parent):
                        self._run(step, engine)
        except Exception as error:
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            self._emit("error", text=f"{kind}{error}")
            raise

    def _in_turn(self) -> Iterator[Step]:
        """Each step under its lock. One that another job is making is left for last."""
        queue = [(step, False) for step in self.steps]
        for step, wait in queue:
            assert step.result is not None
            try:
                with locked(step.result.lock, wait):
                    yield step
            except BlockingIOError:
                queue.append((step, True))

    def _run(self, step: Step, engine: Callable[[], "Engine | External"]) -> None:
        result = step.result
        assert result is not None
        self._emit("start", stage=step.name)
        if step.read():  # another job made it meanwhile
            return self._emit("end", stage=step.name, status="cached")
        step.require_same_files(self.setup, store := Store(self.folder, read_only=True))
        try:
            began, start = time.time(), time.monotonic()
            context = Context(
                setup=self.setup,
                dir=result.begin(),
                inputs={other.name: other.dir for other in step.inputs},
                progress=self._progress(step.name),
                say=partial(self._say, step.name),
                start_engine=engine,
            )
            metrics = {name: float(value) for name, value in step.stage.run(context).items()}
            precision, machine = {}, self._machine()
            if step.stage.needs == "engine":
                from bringup.runtime.engine import Engine

                precision = dict.fromkeys(("activations", "kv_cache"), "the server's own")
                if isinstance(ours := engine(), Engine):
                    precision = {
                        "activations": ours.info.activations,
                        "kv_cache": ours.info.kv_dtype,
                    }
                    if ours.info.kernels == "triton":
                        machine["launch_table"] = ours.info.launch_table
                        context.say(f"launch table: {ours.info.launch_table}")
                    metrics |= rebalancing.report(ours.rounds, self.setup, context.dir)
                    ours.rounds.clear()
            seconds = time.monotonic() - start
            step.require_same_files(self.setup, store)
            result.publish(Manifest(metrics, seconds, {}, precision, began, machine))
        finally:
            result.discard()
        self._emit("end", stage=step.name, status="done")

    def _machine(self) -> dict[str, str]:
        job = {} if self.launcher_pid else {"slurm_job_id": os.environ["SLURM_JOB_ID"]}
        return environment(visible_gpus() if self.setup.device == "cuda" else []) | job

    def _start_engine(self) -> AbstractContextManager["Engine | External"]:
        from bringup.pipeline.engines.external import connected
        from bringup.runtime.engine import Engine

        config = replace(self.engine, shared_folder=self._shared if self.engine.nodes > 1 else None)
        inputs = {source.name: source for source in self.steps[0].inputs}
        for source in inputs.values():
            config = source.stage.configure(config, source.dir)
        if self.setup.engine.is_native:
            return Engine(config, self._progress("loading the model"))
        setup = self.setup
        if "tune" in inputs:
            setup = replace(setup, engine=replace(setup.engine, tuned=str(inputs["tune"].dir)))
        placement = inputs["place"].dir if "place" in inputs else None
        return connected(setup, config, placement, self.folder)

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
        with (self.folder / EVENTS).open("a") as file:
            file.write(json.dumps({"kind": kind, **details}) + "\n")


def read_events(folder: Path, offset: int = 0) -> tuple[list[dict[str, Any]], int]:
    """The whole lines from `offset` on, and where the next will start."""
    with suppress(FileNotFoundError), (folder / EVENTS).open("rb") as file:
        file.seek(offset)
        lines = [line for line in file if line.endswith(b"\n")]
        # A full disk can leave the start of one event before the next.
        events = [json.loads(line[line.rindex(b'{"kind"') :]) for line in lines]
        return events, offset + sum(map(len, lines))
    return [], offset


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
