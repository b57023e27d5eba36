"""The command: check, download, run, report."""

import os
import signal
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig

from bringup.errors import InputError
from bringup.pipeline.config import Config, parse, schema
from bringup.pipeline.execute import StageError, execute
from bringup.pipeline.fit import misfit
from bringup.pipeline.plan import Plan, make_plan
from bringup.pipeline.report import Display, write_summary
from bringup.pipeline.source import download
from bringup.pipeline.store import Store
from bringup.pipeline.tracking import Tracker, redact


def main() -> None:
    ConfigStore.instance().store("schema", schema())
    _application()


@hydra.main(config_path="pkg://bringup.conf", config_name="config", version_base="1.3")
def _application(composed: DictConfig) -> None:
    _on_stop_signals(_quit)
    try:
        launch(parse(composed))
    except (InputError, StageError, OSError) as error:
        sys.exit(f"error: {redact(str(error))}")
    except KeyboardInterrupt:
        _quit()


def _on_stop_signals(handler: Callable[[int, FrameType | None], object]) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, handler)


def _quit(*_: object) -> None:
    """An exception would wait for the threads that hash or download, which need no clean-up."""
    with suppress(OSError):  # the terminal may be gone
        os.write(2, b"interrupted\n")
    os._exit(130)


def launch(config: Config) -> None:
    store = Store(Path(config.workdir).expanduser().resolve(), read_only=config.dry_run)
    run_name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    display = Display()
    summary = Path(config.summary).expanduser() if config.summary else None
    if summary and summary.is_dir():
        raise InputError(f"summary={config.summary} is a folder; name a file")
    plan = make_plan(config, store, run_name)
    problem = misfit(plan, store.workdir)
    if problem and not config.dry_run:
        raise InputError(problem)
    if summary:
        summary.parent.mkdir(parents=True, exist_ok=True)
    display.heading(plan)

    def report(plan: Plan) -> None:
        if summary:
            write_summary(plan, summary)
        display.table(plan, store.workdir)

    if config.dry_run:
        report(plan)
        if problem:
            display.say(f"This machine would refuse the run: {problem}")
        return
    for step in plan.pending:
        step.stage.fetch(plan.setup)
    if plan.needs_download:
        download(config.model)
        plan = make_plan(config, store, run_name)  # now by revision, and with the files audited
        if problem := misfit(plan, store.workdir):
            raise InputError(problem)
    tracker = Tracker(config, plan, store.workdir)
    with tracker.running():
        _on_stop_signals(signal.default_int_handler)
        try:
            for step in plan.steps:
                if step.status != "planned":
                    tracker.log_step(step)
            with display.bars:
                logs = store.workdir / "logs" / run_name
                execute(plan, logs, config.cluster.timeout_minutes, display, tracker.log_step)
        finally:
            report(plan)
            display.say(f"MLflow run {tracker.run_id} in {tracker.uri}")
