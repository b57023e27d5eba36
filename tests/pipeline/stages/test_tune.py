"""The stage from its settings to MLflow and the engines, on GPUs that are made up."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from huggingface_hub import constants
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore

from benchmarks import tuning as benchmark
from bringup.errors import InputError
from bringup.kernels.foreign import MODULES
from bringup.kernels.table import Table
from bringup.pipeline import job, plan
from bringup.pipeline.cluster.local import Local
from bringup.pipeline.config import parse, schema
from bringup.pipeline.engines import external
from bringup.pipeline.engines.templates import render
from bringup.pipeline.engines.tuning import installed_kernel
from bringup.pipeline.machine import Gpu
from bringup.pipeline.stages import tune
from bringup.pipeline.store import Manifest, Store
from bringup.pipeline.sweep import Member, tasks_of
from bringup.pipeline.tracking import Tracker
from tests.fake_gpu import COUNTS, DEFAULT, KEYS, FakeGpu, best, cost

GPUS = [Gpu("NVIDIA H200", 140 << 30, "580", f"GPU-{n}") for n in range(2)]
VLLM_FILE = "E=256,N=512,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json"
SGLANG_FILE = f"configs/triton_3_9_0/{VLLM_FILE.replace('128,', '128, ')}"
BASE = "model=qwen3_5_35b stages=[tune] tune.hang_seconds=1e6 tune.budget_minutes=1e6"


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    for module in plan, job, tune:
        monkeypatch.setattr(module, "visible_gpus", lambda: GPUS)
    for engine, module in MODULES.items():
        (file := Path("site", f"{module.replace('.', '/')}.py")).parent.mkdir(parents=True)
        file.touch()
        Path("site", engine, "__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    installed_kernel.cache_clear()


def member(overrides=""):
    words = dict(word.split("=", 1) for word in f"{BASE} {overrides}".split())
    ConfigStore.instance().store("schema", schema())
    with initialize_config_module("bringup.conf", version_base="1.3"):
        config = parse(compose("config", list(map("=".join, words.items()))))
    return Member("", config, plan.make_plan(config, Store(Path("work").resolve()), "run"))


def job_of(made, name):
    return job.Job([made.step(name)], made.plan.setup, made.plan.engine, Path(), os.getpid())


def run(monkeypatch, overrides, **fake):
    """As its job would, after a `record` that made nothing. Returns the launch that follows."""
    gpu, made = FakeGpu(Path.cwd(), **fake), member(overrides)
    monkeypatch.setattr(tune.Tune, "_loader", lambda *_: gpu)
    made.step("record").result.begin()
    made.step("record").result.publish(Manifest({}, 0, {}))
    job_of(made, "tune")._run_all()
    return member(overrides)


def test_a_table_reaches_the_engine_and_its_times_reach_mlflow(monkeypatch, tmp_path):
    from mlflow import MlflowClient

    made = run(monkeypatch, "", mishaps={("time", 8, 4, 1): "no build"})
    step = made.step("tune")
    table = Table.load(Path(step.stage.configure(made.plan.engine, step.dir).launch_table))
    assert table == Table({key: {n: best(n) for n in COUNTS} for key in KEYS}, "Fake GPU", "3.9.0")
    assert [step.metrics[name] for name in ("gpus", "untuned", "refined")] == [2, 0, 8]
    said = [event["text"] for event in job.read_events(Path())[0] if event["kind"] == "say"]
    assert said == ["tune: skipped candidates: 2 unusable. See journal.jsonl"]
    plot = ElementTree.parse(step.dir / "times.svg")
    assert len(plot.findall(".//{*}polyline")) == 2 * len(KEYS)

    Tracker([made], tmp_path / "work/sweeps/one", print).open()
    client = MlflowClient(f"sqlite:///{tmp_path}/work/mlflow.db")
    (logged,) = client.search_runs([client.get_experiment_by_name("bringup").experiment_id])
    history = client.get_metric_history(logged.info.run_id, "tune/delta_net_heads1.tuned_us")
    assert sorted((point.step, point.value) for point in history) == [(n, 10 * n) for n in COUNTS]
    assert logged.data.metrics["tune/delta_net_heads1.1.default_us"] == cost(DEFAULT, 1)
    assert "tune/delta_net_heads1.8.default_us" not in logged.data.metrics
    files = client.list_artifacts(logged.info.run_id, "tune")
    assert "tune/times.svg" in [file.path for file in files]


@pytest.mark.parametrize(
    ("engine", "file", "variable", "stamp"),
    [
        ("vllm", VLLM_FILE, "VLLM_TUNED_CONFIG_FOLDER", {"triton_version": "3.9.0"}),
        ("sglang", SGLANG_FILE, "SGLANG_MOE_CONFIG_DIR", {}),
    ],
)
def test_an_engine_starts_with_the_file_tuned_for_it(monkeypatch, engine, file, variable, stamp):
    overrides = f"engine={engine} tune.target={engine} tune.tokens=[2,4] stages=[tune,bench]"
    made = run(monkeypatch, overrides, file=file, keys=KEYS[:1])
    folder = made.step("tune").dir
    counts = {"1": DEFAULT, "2": best(2), "4": best(4), "8": DEFAULT}
    assert json.loads((folder / file).read_text()) == stamp | counts

    def connected(setup, config, placement, logs):
        return render(setup, "checkpoint", placement, logs, 0, "NVIDIA H200")

    monkeypatch.setattr(external, "connected", connected)
    started = job_of(made, "bench")._start_engine()
    assert started.env[variable] == str(folder)
    assert any(argument.endswith("-backend=triton") for argument in started.command)
    assert ("--disable-shared-experts-fusion" in started.command) == (engine == "sglang")


def test_our_engine_never_takes_anothers_file_nor_another_ours():
    made = member("tune.target=vllm")
    assert made.step("tune").stage.configure(made.plan.engine, Path()) == made.plan.engine
    made = member("engine=vllm stages=[tune,bench]")
    assert made.step("tune").status == "skipped" and "tune.target=vllm" in made.step("tune").note
    assert made.step("tune") not in made.step("bench").inputs


@pytest.mark.parametrize(
    ("overrides", "slots", "width"),
    [
        ("", 256, 512),
        ("ranks=2", 128, 512),
        ("ranks=2 tune.tp=4", 256, 128),
        ("tune.ep=8", 32, 512),
        ("ranks=2 engine=vllm engine.ep=1", 256, 256),
        ("ranks=2 eplb=online", 144, 512),
        ("tune.target=sglang tune.tp=2 tune.ep=2", 128, 256),
    ],
)
def test_tp_and_ep_choose_the_shape(overrides, slots, width):
    made = member(f"tune.target=vllm {overrides}")
    shard, _ = made.step("tune").stage.depends_on(made.plan.setup)
    assert (shard.format, shard.slots, shard.hidden, shard.width) == ("fp8", slots, 2048, width)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("tune.target=trtllm", "not one of: native, vllm, sglang"),
        ("tune.target=native tune.tp=2", "tune.tp needs tune.target=vllm or sglang"),
        ("tune.hang_seconds=0", "must be above 0"),
        ("tune.tokens=[3]", "must be some of"),
        ("quant=nvfp4", "does not run nvfp4 on its Triton kernel"),
        ("tune.tp=0", "tune.tp=0 must be at least 1"),
        ("tune.tp=3", "must divide an expert's width of 512"),
        ("tune.tp=8", "would cut through its FP8 blocks"),
        ("tune.tp=2 tune.ep=2", "tune.tp or tune.ep must be 1"),
        ("tune.target=sglang tune.ep=3", "must divide the 256 experts"),
        ("engine=vllm tune.tp=2", "would not read a file for tune.tp=2"),
        ("engine=sglang", "engine=sglang cannot use tune.target=vllm"),
        ("engine.device=cpu", "needs a GPU"),
        ("tune.python=/no/python", "cannot start tune.python=/no/python"),
        ("tune.python=/bin/true", "is not Python"),
    ],
)
def test_what_cannot_work_is_refused_before_any_job(overrides, cause):
    with pytest.raises(InputError, match=cause):
        member(f"tune.target=vllm {overrides}")


def test_the_engine_must_be_installed_and_its_kernel_is_in_the_key():
    def key(overrides=""):
        installed_kernel.cache_clear()
        return member(f"tune.target=vllm {overrides}").step("tune").key

    before, file = key(), Path("site", f"{MODULES['vllm'].replace('.', '/')}.py")
    file.write_text("# a later version")
    assert key() != before
    file.unlink()
    with pytest.raises(InputError, match="this version of vllm cannot be tuned"):
        key()
    Path("bare").write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "$@"')
    Path("bare").chmod(0o755)
    with pytest.raises(InputError, match=r"needs vllm, which \./bare lacks"):
        key("tune.python=./bare")
    assert key("tune.python=./bare cluster=slurm")  # its nodes may have it


def test_a_given_table_replaces_tuning_and_is_checked_at_the_launch():
    Table(gpu="NVIDIA H200").save(Path("mine.json"))
    for wanted in "defaults", "mine.json":
        made = member(f"stages=[tune,bench] engine.launch_table={wanted}")
        assert made.step("tune").status == "skipped" and made.plan.engine.launch_table == wanted
    Table(gpu="NVIDIA H200", triton="3.6.0").save(Path("mine.json"))
    changed = member("stages=[tune,bench] engine.launch_table=mine.json")
    assert changed.step("bench").key != made.step("bench").key
    Path("mine.json").write_text("{")
    with pytest.raises(InputError, match=r"mine\.json is not a launch table"):
        member("stages=[bench] engine.launch_table=mine.json")


def test_a_local_job_takes_every_free_gpu(monkeypatch, tmp_path):
    taken, tasks = [], tasks_of([member()])
    monkeypatch.setattr(Local, "_submit", lambda _, task, gpus, locks: taken.append((gpus, locks)))
    for task in tasks:  # `record` still holds its own
        Local(tmp_path, tmp_path).start([replace(task, after=[])])
    for _, locks in taken:
        locks.close()
    Local(tmp_path, tmp_path).start([replace(tasks[-1], after=[])])
    assert [gpus for gpus, _ in taken] == [["GPU-0"], ["GPU-1"], ["GPU-0", "GPU-1"]]


def test_a_slurm_job_can_be_given_more_gpus():
    made = member("cluster=slurm +cluster.jobs.tune.gres=gpu:4")
    assert [task.flags["gres"] for task in tasks_of([made])] == ["gpu:1", "gpu:4"]


def test_a_budget_too_short_for_one_search_says_so(monkeypatch):
    with pytest.raises(InputError, match=r"no search ended within tune\.budget_minutes"):
        run(monkeypatch, "tune.budget_minutes=1e-30")


def test_the_benchmark_tells_a_winner_from_a_poor_table(monkeypatch):
    run(monkeypatch, "")
    made, step = benchmark.tuned(BASE.split())
    assert benchmark.exhaustive(made, step, [1, 8])
    Table({KEYS[0]: {1: best(1), 8: DEFAULT}}).save(step.dir / tune.TABLE)
    assert not benchmark.exhaustive(made, step, [1, 8])
