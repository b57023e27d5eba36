"""The command: check, download, run, report."""

import sys
import time
import uuid
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig

from bringup.errors import InputError
from bringup.pipeline.config import Config, parse, schema
from bringup.pipeline.execute import StageError, Supervision, execute
from bringup.pipeline.fit import misfit
from bringup.pipeline.plan import Plan, make_plan
from bringup.pipeline.report import Display, write_summary
from bringup.pipeline.signals import StopRequests, on_stop_signals, quit_now
from bringup.pipeline.source import download
from bringup.pipeline.store import Store
from bringup.pipeline.tracking import Tracker, redact


def main() -> None:
    ConfigStore.instance().store("schema", schema())
    _application()


@hydra.main(config_path="pkg://bringup.conf", config_name="config", version_base="1.3")
def _application(composed: DictConfig) -> None:
    on_stop_signals(quit_now)
    try:
        launch(parse(composed))
    except (InputError, StageError, OSError) as error:
        sys.exit(f"error: {redact(str(error))}")
    except KeyboardInterrupt:
        quit_now()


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
    supervision = Supervision(
        display, tracker.log_step, StopRequests(), config.cluster.timeout_minutes
    )
    with tracker.running():
        try:
            for step in plan.steps:
                if step.status != "planned":
                    tracker.log_step(step)
            with display.bars:
                execute(plan, store.workdir / "logs" / run_name, supervision)
        finally:
            report(plan)
            display.say(f"MLflow run {tracker.run_id} in {tracker.uri}")
