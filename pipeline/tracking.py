"""An MLflow run for each member, under a parent for a sweep. Only the launcher writes to them."""

import json
import logging
import os
import re
import socket
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import yaml

from bringup.errors import InputError
from bringup.pipeline.config import MANNER, Config
from bringup.pipeline.job import is_alive
from bringup.pipeline.machine import environment
from bringup.pipeline.plan import Step
from bringup.pipeline.redaction import redact, redact_settings
from bringup.pipeline.series import SERIES
from bringup.pipeline.store import locked
from bringup.pipeline.sweep import Member

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

SMALL_FILE = 2**20
TRACE_SUFFIX = ".trace.json.gz"  # a profile is logged whatever its size
BULKY = ("model.config", "engine.preset")  # as parameters, they would drown those that vary
MACHINE_TAGS = ("slurm_job_id", "gpus", "launch_table")
# With these, a saved config runs as it is.
HYDRA = {"hydra": {"output_subdir": None, "run": {"dir": "."}, "job_logging": {"version": 1}}}


class Tracker:
    """Results live in the workdir, so a tracking server that fails only delays their logging."""

    def __init__(self, members: Sequence[Member], folder: Path, say: Callable[[str], None]) -> None:
        self._members, self._folder, self._say = members, folder, say
        self._runs: dict[Member | None, str] = {}  # those still open. None is the parent
        self._logged: set[Step] = set()
        self._top = ""

    def open(self) -> None:
        """A SLURM sweep takes over the runs that its last launcher left open."""
        with self._guard():
            self._client, self._experiment = _connect(self._folder.parents[1])
            left = {}
            for run in _abandoned(self._client, self._experiment):
                tags = run.data.tags
                if tags["cluster"] == "local":
                    self._client.set_terminated(run.info.run_id, "KILLED")
                elif tags["sweep"] == self._folder.name:
                    left[run.info.run_name] = run.info.run_id
            if len(self._members) > 1:
                name = f"{self._members[0].config.model.name}-sweep-{self._folder.name}"
                self._runs[None] = self._begin(name, left, {})
            for member in self._members:
                self._runs[member] = self._begin(member.title, left, self._tags(member))
                self._log_config(member)
            self._top = next(iter(self._runs.values()))
        for member in self._members:
            self.update(member)

    def update(self, member: Member) -> None:
        if member in self._runs:
            with self._guard():
                for step in member.plan.steps:
                    if step.status != "planned" and step not in self._logged:
                        self._log_step(self._runs[member], step)
                        self._logged.add(step)

    def close(self, interrupted: bool) -> None:
        """Also writes the reports."""
        from bringup.pipeline.comparison import html, markdown

        baseline = self._members[self._members[0].config.baseline]
        (self._folder / "report.html").write_text(html(self._members, baseline), "utf-8")
        (self._folder / "table.md").write_text(markdown(self._members, baseline), "utf-8")
        self._say(f"report: {self._folder / 'report.html'}")
        with self._guard():
            for member, run in self._runs.items():
                shown = [*dict.fromkeys((baseline, member))] if member else self._members
                self._client.log_text(run, html(shown, baseline), "report.html")
                self._client.log_text(run, markdown(shown, baseline), "table.md")
                whole = not any(m.error or m.plan.pending for m in ([member] if member else shown))
                status = "FINISHED" if whole else "KILLED" if interrupted else "FAILED"
                self._client.set_terminated(run, status)
            if self._runs:
                self._say(f"MLflow run {self._top} in {redact(_uri(self._folder.parents[1]))}")

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # MLflow passes on those of its many back ends
            self._runs.clear()
            cause = redact(str(error)).partition("\n")[0][:300]
            self._say(
                f"warning: cannot log to MLflow at {redact(_uri(self._folder.parents[1]))}: {cause}"
                "\nThe results are kept, and the same command will log them once it is back"
            )

    def _begin(self, name: str, left: dict[str, str], tags: dict[str, str]) -> str:
        from mlflow.entities import RunTag

        tags |= {
            "sweep": self._folder.name,
            "cluster": self._members[0].config.cluster.name,
            "host": socket.gethostname(),
            "launcher": json.dumps([os.getpid(), psutil.Process().create_time()]),
            "mlflow.source.git.commit": _commit(),
        }
        if None in self._runs:
            tags["mlflow.parentRunId"] = self._runs[None]
        if name not in left:
            return self._client.create_run(self._experiment, tags=tags, run_name=name).info.run_id
        self._client.log_batch(left[name], tags=[RunTag(*tag) for tag in tags.items()])
        return left[name]

    def _tags(self, member: Member) -> dict[str, str]:
        plan = member.plan
        tags = {"weights": member.config.model.weights, "code": plan.code.folder.name}
        if not (plan.setup.random_weights or plan.setup.engine.is_url):
            tags["checkpoint"] = str(plan.setup.source.weights)
        if member.config.cluster.is_local:
            return tags | environment(plan.gpus)
        ended = (step.manifest.machine.get("slurm_job_id") for step in plan.steps if step.manifest)
        jobs = dict.fromkeys(filter(None, [*ended, *(task.job_id for task in member.tasks)]))
        return tags | {"slurm_job_ids": ",".join(jobs)}

    def _log_config(self, member: Member) -> None:
        from mlflow.entities import Param

        settings = redact_settings(member.config.experiment())
        params = [Param(key, str(value)) for key, value in _flatten(settings)]
        self._client.log_batch(self._runs[member], params=params)
        manner = {key: getattr(Config(), key) for key in MANNER}
        text = yaml.safe_dump(settings | manner | HYDRA).replace("${", "\\${")
        self._client.log_text(self._runs[member], text, "config.yaml")

    def _log_step(self, run: str, step: Step) -> None:
        from mlflow.entities import Metric, RunTag

        tags, metrics = {"status": step.status, "note": redact(step.remark)}, []
        if manifest := step.manifest:
            tags |= {"dir": str(step.dir), **manifest.precision}
            tags |= {key: manifest.machine.get(key, "") for key in MACHINE_TAGS}
            for name, size in manifest.files.items():
                is_small = size <= SMALL_FILE and not name.endswith(".safetensors")
                if is_small or name.endswith(TRACE_SUFFIX):
                    folder = str(Path(step.name, name).parent)
                    self._client.log_artifact(run, str(step.dir / name), folder)
            values = manifest.metrics | {"seconds": manifest.seconds}
            points = {key: [(0, value)] for key, value in values.items()}
            if SERIES in manifest.files:
                stored = json.loads((step.dir / SERIES).read_text())
                for key, series in stored["series"].items():
                    points[key] = list(zip(stored["steps"], series, strict=True))
            # The stage's own time, so that logging it again after a re-attach adds nothing.
            prefix, when = step.stage.label() or step.name, int(1000 * manifest.ended)
            metrics = [
                Metric(re.sub(r"[^\w./ -]", "_", f"{prefix}/{key}"), value, when, at)
                for key, series in points.items()
                for at, value in series
                if value is not None  # a gap in a series
            ]
        named = [RunTag(f"{step.name}/{key}", value) for key, value in tags.items() if value]
        self._client.log_batch(run, metrics=metrics, tags=named)


def abandon(sweep: Path) -> None:
    """Ends the runs of a cancelled sweep that has no launcher to do so."""
    try:
        client, experiment = _connect(sweep.parents[1])
        for run in _abandoned(client, experiment):
            if run.data.tags["sweep"] == sweep.name:
                client.set_terminated(run.info.run_id, "KILLED")
    except Exception as error:
        raise InputError(f"the jobs are cancelled, but MLflow failed: {error}") from None


def _uri(workdir: Path) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{workdir / 'mlflow.db'}"


def _connect(workdir: Path) -> tuple["MlflowClient", str]:
    """A client, and the experiment's id."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its own seven take minutes
    from mlflow import MlflowClient

    logging.getLogger("mlflow.store.db.utils").disabled = True  # a traceback of what it then raises
    own = not os.environ.get("MLFLOW_TRACKING_URI")
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "bringup")
    with locked(workdir / ".mlflow.lock"):  # two processes cannot both create the tables
        if own and not (file := workdir / "mlflow.db").exists():
            # By rename: MLflow cannot open a database whose creation was interrupted.
            (draft := file.with_name(f".{file.name}.partial")).unlink(missing_ok=True)
            MlflowClient(f"sqlite:///{draft}").search_experiments()
            draft.rename(file)
        client = MlflowClient(_uri(workdir))
        if found := client.get_experiment_by_name(name):
            return client, found.experiment_id
        artifacts = (workdir / "mlflow-artifacts").as_uri() if own else None
        return client, client.create_experiment(name, artifacts)


def _abandoned(client: "MlflowClient", experiment: str) -> Iterator["Run"]:
    """Open runs whose launcher has ended. A SLURM sweep's may have been on another login node."""
    for run in client.search_runs(
        [experiment], "attributes.status = 'RUNNING'", max_results=50_000
    ):
        tags = run.data.tags
        if "launcher" not in tags:
            continue
        if tags["host"] == socket.gethostname():
            pid, started = json.loads(tags["launcher"])
            with suppress(psutil.NoSuchProcess):
                if (
                    is_alive(process := psutil.Process(pid))
                    and abs(process.create_time() - started) < 2
                ):
                    continue
        elif tags["cluster"] == "local":
            continue
        yield run


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if not isinstance(value, dict):
            yield f"{prefix}{key}", value
        elif f"{prefix}{key}" not in BULKY:
            yield from _flatten(value, f"{prefix}{key}.")


@cache
def _commit() -> str:
    checkout = Path(__file__).resolve().parents[1]
    if (checkout / ".git").exists():
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        with suppress(OSError):
            found = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
            return found.stdout.strip()
    return ""
