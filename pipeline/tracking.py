"""One MLflow run for each launch. Only the launcher writes to it."""

import json
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
import yaml

from bringup.errors import InputError
from bringup.pipeline.config import Config
from bringup.pipeline.job import is_alive
from bringup.pipeline.machine import environment
from bringup.pipeline.plan import Plan, Step
from bringup.pipeline.rebalancing import SERIES
from bringup.pipeline.store import locked

SMALL_FILE = 2**20


class Tracker:
    def __init__(self, config: Config, plan: Plan, workdir: Path) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        remote = os.environ.get("MLFLOW_TRACKING_URI")
        uri = remote or f"sqlite:///{workdir / 'mlflow.db'}"
        self.uri = redact(uri)
        name = f"{config.model.name}-{config.quant.name}-{config.eplb.name}-ep{config.ranks}"
        tags = environment(plan.gpus) | {
            "weights": config.model.weights,
            "host": socket.gethostname(),
            "launcher": json.dumps([os.getpid(), psutil.Process().create_time()]),
            "mlflow.source.git.commit": _commit(),
        }
        try:
            with locked(workdir / ".mlflow.lock"):  # two processes cannot both create the tables
                if not remote:
                    _create_database(workdir / "mlflow.db")
                self.client = MlflowClient(uri)
                experiment = self._experiment(None if remote else workdir / "mlflow-artifacts")
            self._close_abandoned(experiment)
            self.run_id = self.client.create_run(experiment, tags=tags, run_name=name).info.run_id
        except Exception as error:  # MLflow passes on those of its many back ends
            cause = redact(str(error)).partition("\n")[0][:300]
            raise InputError(f"cannot open MLflow at {self.uri}: {cause}") from None
        self._settings = json.loads(redact(json.dumps(asdict(config))))
        self._params = [Param(key, str(value)) for key, value in _flatten(self._settings)]

    @contextmanager
    def running(self) -> Iterator[None]:
        status = "FAILED"
        try:
            self.client.log_batch(self.run_id, params=self._params)
            self.client.log_text(self.run_id, yaml.safe_dump(self._settings), "config.yaml")
            yield
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            self.client.set_terminated(self.run_id, status)

    def log_step(self, step: Step) -> None:
        from mlflow.entities import Metric, RunTag

        tags = {"status": step.status, "note": redact(step.note)}
        values = dict(step.metrics)
        if step.manifest:
            tags |= {"dir": str(step.dir), **step.manifest.precision}
            values["seconds"] = step.manifest.seconds
            for name, size in step.manifest.files.items():
                if size <= SMALL_FILE and not name.endswith(".safetensors"):
                    folder = str(Path(step.name, name).parent)
                    self.client.log_artifact(self.run_id, str(step.dir / name), folder)
        prefix = step.stage.label() or step.name
        points = {key: [(0, value)] for key, value in values.items()}
        if step.manifest and SERIES in step.manifest.files:
            stored = json.loads((step.dir / SERIES).read_text())
            for key, series in stored["series"].items():
                points[key] = list(zip(stored["steps"], series, strict=True))
        now = int(time.time() * 1000)
        self.client.log_batch(
            self.run_id,
            metrics=[
                Metric(re.sub(r"[^\w./ -]", "_", f"{prefix}/{key}"), value, now, at)
                for key, series in points.items()
                for at, value in series
            ],
            tags=[RunTag(f"{step.name}/{key}", value) for key, value in tags.items() if value],
        )

    def _experiment(self, artifacts: Path | None) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "bringup")
        if found := self.client.get_experiment_by_name(name):
            return found.experiment_id
        return self.client.create_experiment(name, artifacts.as_uri() if artifacts else None)

    def _close_abandoned(self, experiment: str) -> None:
        """A launcher that was killed outright has left its run open."""
        for run in self.client.search_runs([experiment], "attributes.status = 'RUNNING'"):
            tags = run.data.tags
            if tags.get("host") == socket.gethostname() and "launcher" in tags:
                pid, started = json.loads(tags["launcher"])
                with suppress(psutil.NoSuchProcess):
                    process = psutil.Process(pid)
                    if is_alive(process) and abs(process.create_time() - started) < 2:
                        continue
                self.client.set_terminated(run.info.run_id, "KILLED")


def _create_database(file: Path) -> None:
    """By rename: MLflow cannot open a database whose creation was interrupted."""
    from mlflow import MlflowClient

    if not file.exists():
        draft = file.with_name(f".{file.name}.partial")
        draft.unlink(missing_ok=True)
        MlflowClient(f"sqlite:///{draft}").search_experiments()
        draft.rename(file)


def redact(text: str) -> str:
    """Hides the credentials in URIs."""
    return re.sub(r"(?<=://)[^/\s\"]+@", "***@", text)


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if not isinstance(value, dict):
            yield f"{prefix}{key}", value
        elif f"{prefix}{key}" != "model.config":  # it would drown the settings that vary
            yield from _flatten(value, f"{prefix}{key}.")


def _commit() -> str:
    checkout = Path(__file__).resolve().parents[1]
    if (checkout / ".git").exists():
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        with suppress(OSError):
            found = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
            return found.stdout.strip()
    return ""
