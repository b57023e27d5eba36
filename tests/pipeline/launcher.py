"""Runs `launch.py` as a user does, on a tiny checkpoint."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

LAUNCH = Path(__file__).parents[2] / "launch.py"


class Launcher:
    def __init__(self, folder):
        self.command = [sys.executable, LAUNCH]
        self.folder, self.workdir = folder, folder / "work dir"
        self.checkpoint = folder / "tiny"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("MLFLOW_")} | {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": str(folder / "hub"),
            "CUDA_VISIBLE_DEVICES": "",
            "STARTED_BY": str(folder),
        }

    def start(self, *overrides, summary="summary.json"):
        base = ["model=custom", "model.path=tiny", "workdir='work dir'", f"summary={summary}"]
        return subprocess.Popen(
            [*self.command, *sorted([*base, *overrides], key=lambda each: each[0] != "-")],
            cwd=self.folder,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, *overrides):
        process = self.start(*overrides)
        _, errors = process.communicate(timeout=300)
        assert process.returncode == 0, errors
        return self.summary()

    def manage(self, *words):
        command = [*self.command, *words, "workdir=work dir"]
        return subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True
        )

    def summary(self, file="summary.json"):
        """The stages, or for a sweep those of each member."""
        content = json.loads((self.folder / file).read_text())
        return content.get("stages") or {k: v["stages"] for k, v in content["members"].items()}

    def processes(self):
        """Any of them may end at any time, so read their `info`, which holds what was seen."""
        found = psutil.process_iter(["environ", "cmdline", "ppid"])
        return [p for p in found if (p.info["environ"] or {}).get("STARTED_BY") == str(self.folder)]

    def ranks(self):
        commands = {p: " ".join(p.info["cmdline"] or ()) for p in self.processes()}
        found = {p.pid: p for p, command in commands.items() if "bringup.runtime.worker" in command}
        # Until it execs, a rank's child looks like the rank.
        return [p for p in found.values() if p.info["ppid"] not in found]

    def runs(self):
        """Newest first."""
        from mlflow import MlflowClient

        self.client = MlflowClient(f"sqlite:///{self.workdir}/mlflow.db")
        return self.client.search_runs(
            [self.client.get_experiment_by_name("bringup").experiment_id]
        )

    def results(self, stage):
        found = (self.workdir / "artifacts" / stage).glob("*")
        return {path for path in found if path.is_dir()}


def statuses(summary):
    return {name: stage["status"] for name, stage in summary.items()}


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found
