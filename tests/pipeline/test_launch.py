"""The whole pipeline, as a user runs it."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from unittest.mock import patch
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest

from tests.pipeline.launcher import LAUNCH, Launcher, statuses, wait_for
from tests.tiny import save_tiny

ENDLESS = ["stages=[bench]", "ranks=2", "bench.requests=20000", "bench.output_tokens=1000"]


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    launcher = Launcher(tmp_path_factory.mktemp("launch"))
    save_tiny("granite", launcher.checkpoint)
    yield launcher
    for process in launcher.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_every_stage_runs_once_and_then_only_what_changed(launcher):
    settings = ["quant=fp8", "ranks=2", "infer.max_tokens=4", "gsm8k.data=sample", "gsm8k.limit=2"]
    settings += ["bench.concurrency=4", "bench.requests=6", "bench.output_tokens=5"]
    first = launcher.run(*settings, "eplb=static")
    made = ("record", "convert", "place", "infer", "bench", "gsm8k")
    skipped = {"tune": "skipped", "gate": "skipped"}
    assert statuses(first) == dict.fromkeys(made, "done") | skipped
    load = json.loads(Path(first["record"]["dir"], "load.json").read_text())["logical_count"]
    assert [sum(layer) for layer in load] == [3 * first["record"]["metrics"]["tokens"]] * 2
    result = json.loads(Path(first["bench"]["dir"], "result.json").read_text())
    assert (result["total_output_tokens"], result["engine"]["activations"]) == (30, "fp8")
    assert min(result["engine"]["weights_seconds"], result["engine"]["startup_seconds"]) > 0
    assert 3 <= result["mean_active_experts"] <= first["place"]["metrics"]["slots"]
    assert first["infer"]["metrics"]["prompts"] == 16
    assert len(Path(first["gsm8k"]["dir"], "samples.jsonl").read_text().splitlines()) == 2

    shutil.copytree(launcher.checkpoint, launcher.folder / "moved")
    second = launcher.run(*settings, "eplb=static", "model.path=moved")
    assert statuses(second) == dict.fromkeys(made, "cached") | skipped
    run = launcher.runs()[0]
    assert run.info.status == "FINISHED"
    assert (run.data.params["quant.name"], run.data.tags["weights"]) == ("fp8", "checkpoint")
    for name in made:
        assert second[name]["metrics"] == first[name]["metrics"]
        label = "sample" if name == "gsm8k" else name
        assert run.data.metrics[f"{label}/seconds"] > 0
        for key, value in first[name]["metrics"].items():
            assert run.data.metrics[f"{label}/{key}"] == value
    assert not any(key.startswith("gsm8k") for key in run.data.metrics)
    logged = launcher.client.list_artifacts(run.info.run_id, "record")
    assert "record/load.json" in [file.path for file in logged]

    third = statuses(launcher.run(*settings, "eplb=none", "dry_run=true"))
    assert (third["convert"], third["infer"]) == ("cached", "planned")
    assert {path.name for path in launcher.folder.iterdir()} == {
        "tiny",
        "moved",
        "work dir",
        "summary.json",
    }


def test_nvfp4_is_calibrated_converted_and_run_as_it_will_be_served(launcher):
    settings = ["quant=nvfp4", "engine.activations=stored", "infer.max_tokens=2"]
    summary = launcher.run("stages=[infer]", *settings)
    assert list(summary) == ["record", "convert", "place", "infer"]
    logged = launcher.runs()[0].data
    assert (logged.tags["infer/activations"], logged.tags["infer/kv_cache"]) == (
        "nvfp4",
        "bfloat16",
    )
    assert 0.075 < logged.metrics["convert/relative_error/model.layers.1"] < 0.085


def test_online_rebalancing_reaches_mlflow_as_series(launcher):
    settings = ["ranks=2", "quant=bf16", "eplb=online", "eplb.window_tokens=1"]
    infer = launcher.run("stages=[infer]", *settings)["infer"]
    stored = json.loads(Path(infer["dir"], "series.json").read_text())
    run = launcher.runs()[0].info.run_id
    for name in ("eplb_balance", "eplb_slots_moved", "eplb_bytes_moved"):
        history = launcher.client.get_metric_history(run, f"infer/{name}")
        logged = sorted((point.step, point.value) for point in history)
        assert logged == list(zip(stored["steps"], stored["series"][name], strict=True))
        assert len(logged) > 1 and logged[-1][1] == infer["metrics"][name] > 0


def test_a_sweep_shares_work_and_outlives_a_failed_member(launcher):
    (launcher.folder / "<i>|.txt").write_text("a" * 80)
    settings = ["stages=[infer]", "infer.max_tokens=3", "quant=mxfp4", "infer.prompts='<i>|.txt'"]
    process = launcher.start("-m", *settings, "engine.max_length=50,100,200", "baseline=1")
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 1 and errors.startswith(
        "error: engine.max_length=50: infer failed"
    )
    assert Path(errors.partition("log: ")[2].strip()).is_file()
    assert len(re.findall("convert.*: running", output)) == 1
    ends = [stages["infer"]["status"] for stages in launcher.summary().values()]
    assert ends == ["failed", "done", "done"]

    *children, parent = launcher.runs()[:4]
    assert {run.info.run_name: run.info.status for run in children} == {
        "engine.max_length=50": "FAILED",
        "engine.max_length=100": "FINISHED",
        "engine.max_length=200": "FINISHED",
    }
    assert parent.info.status == "FAILED"
    for run in children:
        assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert run.data.metrics["convert/relative_error"] > 0.1
    table = Path(launcher.client.download_artifacts(parent.info.run_id, "table.md")).read_text()
    assert "| engine.max_length=100, baseline |" in table and "(+0.0%)" in table

    saved = Path(launcher.client.download_artifacts(children[0].info.run_id, "config.yaml"))
    again = ["--config-path", saved.parent, "summary=summary.json"]
    subprocess.run([*launcher.command, *again], cwd=launcher.folder, env=launcher.env, check=True)
    assert launcher.summary()["infer"]["status"] == "cached"


def test_results_wait_for_a_tracking_server_and_can_be_forced_listed_and_cleared(launcher):
    settings = ["stages=[place]", "eplb=static", "ranks=2", "record.tokens=40"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        with patch.dict(launcher.env, MLFLOW_TRACKING_URI=uri, no_proxy="127.0.0.1"):
            output, errors = (process := launcher.start(*settings)).communicate(timeout=300)
    assert process.returncode == 0 and "cannot log to MLflow" in output
    assert "hunter2" not in output + errors
    assert statuses(launcher.run(*settings)) == {"record": "cached", "place": "cached"}
    assert launcher.runs()[0].data.metrics["place/slots"] == 12

    forced = launcher.run(*settings, "force=[record]")
    assert statuses(forced) == {"record": "done", "place": "done"}
    folder = Path(forced["place"]["dir"])
    assert f"place/{folder.name}" in launcher.manage("artifacts").stdout
    assert [launcher.manage("clear", what).returncode for what in ("../..", "")] == [1, 1]
    assert launcher.manage("clear", f"place/{folder.name}").stdout.startswith("deleted 1 ")
    assert not folder.exists() and Path(forced["record"]["dir"]).exists()


def test_two_launchers_share_one_result(launcher):
    settings = ["stages=[convert,record,gsm8k]", "quant=fp8", "model.weights=random"]
    both = [launcher.start(*settings, summary=f"'work dir/{i}.json'") for i in range(2)]
    for process in both:
        assert process.wait(300) == 0, process.stderr.read()
    one, other = (launcher.summary(f"work dir/{i}.json") for i in range(2))
    assert sorted([one["record"]["status"], other["record"]["status"]]) == ["cached", "done"]
    assert one["record"]["dir"] == other["record"]["dir"]
    assert one["convert"]["status"] == one["gsm8k"]["status"] == "skipped"
    assert launcher.runs()[0].data.tags["weights"] == "random"


def terminate_as_timeout_does(process):
    process.terminate()
    time.sleep(0.01)
    os.killpg(process.pid, signal.SIGTERM)


@pytest.mark.parametrize(
    ("stop", "code", "status"),
    [
        (lambda process, rank: os.killpg(process.pid, signal.SIGINT), 130, "KILLED"),
        (lambda process, rank: terminate_as_timeout_does(process), 130, "KILLED"),
        (lambda process, rank: process.kill(), -9, "KILLED"),
        (lambda process, rank: rank.kill(), 1, "FAILED"),
        (lambda process, rank: rank.parent().kill(), 1, "FAILED"),
    ],
    ids=["ctrl-c", "launcher terminated", "launcher killed", "rank killed", "job killed"],
)
def test_a_stopped_stage_leaves_nothing_behind(launcher, stop, code, status):
    before = launcher.results("bench")
    process = launcher.start(*ENDLESS)
    next(line for line in process.stdout if "running" in line)  # its MLflow run is open by now
    (rank,) = wait_for(lambda: launcher.ranks()[1:])
    stop(process, rank)
    _, errors = process.communicate(timeout=120)
    assert process.returncode == code, errors
    assert "Traceback" not in errors
    wait_for(lambda: not launcher.processes())
    assert launcher.results("bench") == before
    run = launcher.runs()[0].info.run_id
    if code == -9:  # the next launch closes its run
        launcher.run("stages=[tune]")
    else:
        assert launcher.summary()["bench"]["status"] == "failed"
    assert launcher.client.get_run(run).info.status == status


def test_serve_answers_until_ctrl_c(launcher):
    process = launcher.start("stages=[serve]", "serve.port=0")
    line = next(line for line in process.stdout if "http://" in line)
    url = re.search(r"http://127\.0\.0\.1:\d+/v1", line)[0]
    body = json.dumps({"prompt": "ab", "max_tokens": 3, "ignore_eos": True}).encode()
    with build_opener(ProxyHandler({})).open(f"{url}/completions", body) as response:
        assert json.load(response)["usage"]["total_tokens"] == 5
    os.killpg(process.pid, signal.SIGINT)
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    assert not launcher.processes()
    assert launcher.runs()[0].info.status == "FINISHED"


def test_a_dry_run_imports_nothing_slow_and_writes_nothing(tmp_path):
    command = [sys.executable, "-X", "importtime", LAUNCH, "dry_run=true"]
    env = Launcher(tmp_path).env
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "hydra" in imported
    assert not imported & {"torch", "transformers", "mlflow", "lm_eval", "datasets"}
    assert "of weights per rank" in done.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("override", "cause"),
    [("rnaks=2", "rnaks"), ("ranks=two", "'two'"), ("ranks=11", "too many ranks")],
)
def test_errors_are_short(launcher, override, cause):
    process = launcher.start(override)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 1
    assert cause in errors
    assert len(errors.splitlines()) <= 8


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"\tqos: high", 'ours.yaml", line 1'), ("qos: high".encode("utf-16"), "not UTF-8")],
)
def test_a_broken_site_file_is_a_short_error(tmp_path, content, cause):
    (tmp_path / "cluster").mkdir()
    (tmp_path / "cluster" / "ours.yaml").write_bytes(content)
    errors = Launcher(tmp_path).manage("dry_run=true", "--config-dir=.", "cluster=ours").stderr
    assert cause in errors and "Traceback" not in errors


def test_a_hub_timeout_of_years_still_reaches_the_hub(tmp_path):
    launcher = Launcher(tmp_path)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        launcher.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "*"}
        launcher.env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_ETAG_TIMEOUT": "1500000000"}
        _, errors = launcher.start("model.path=absent/model").communicate(timeout=60)
        hub.shutdown()
    assert "cannot get absent/model" in errors and "timeout is too large" not in errors


def test_help_lists_the_recipes(launcher):
    assert "model: custom, deepseek_v3," in launcher.manage("--help").stdout


def test_a_failed_gate_fails_the_run_and_keeps_its_results(launcher):
    published = "gate.references=[{protocol: sample_0shot, score: 99}]"
    settings = ["stages=[gsm8k]", "gsm8k.data=sample", "gsm8k.limit=2", "gsm8k.shots=0", published]
    for status in "done", "cached":
        _, errors = (process := launcher.start(*settings)).communicate(timeout=300)
        assert process.returncode == 1 and "gate says fail: 0.0 against a published 99" in errors
        assert launcher.summary()["gate"]["status"] == status
        run = launcher.runs()[0]
        assert (run.info.status, run.data.metrics["gate/verdict"]) == ("FAILED", -1)
