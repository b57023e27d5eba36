"""Sweeps of a tiny model on a real SLURM, with CPU ranks on two nodes."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.pipeline.launcher import LAUNCH, Launcher, statuses, wait_for
from tests.pipeline.slurm_cluster import slurm_cluster
from tests.tiny import save_tiny

pytestmark = pytest.mark.xdist_group("slurm")
SITE = """\
defaults: [slurm]
ranks_per_node: 1
cpus_per_rank: 2
memory_gib_per_rank: 4
poll_seconds: 1
setup: [export OMP_NUM_THREADS=1]
"""
ON_SITE = ["--config-dir=site", "cluster=ours", "engine.device=cpu", "ranks=2"]
ENDLESS = ["stages=[bench]", "bench.requests=20000", "bench.output_tokens=1000"]


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shared_launcher(cluster, tmp_path_factory):
    launcher = Launcher(tmp_path_factory.mktemp("slurm"))
    save_tiny("granite", launcher.checkpoint)
    (launcher.folder / "site/cluster").mkdir(parents=True)
    (launcher.folder / "site/cluster/ours.yaml").write_text(SITE)
    shutil.copytree(LAUNCH.with_name("bringup"), launcher.folder / "checkout/bringup")
    script = shutil.copy(LAUNCH, launcher.folder / "checkout")
    launcher.command = [*cluster.enter, launcher.command[0], script]
    launcher.env |= cluster.env
    return launcher


@pytest.fixture
def launcher(cluster, shared_launcher):
    yield shared_launcher
    cluster.empty()
    wait_for(lambda: not shared_launcher.processes())


def finish(process, code=0):
    output, errors = process.communicate(timeout=400)
    assert process.returncode == code, output + errors
    return output + errors


def release(cluster):
    for job, _ in cluster.jobs():
        cluster("scontrol", "update", f"JobId={job}", "Partition=main")
    wait_for(lambda: not cluster.jobs())


def rank_on(launcher, node):
    def find():
        return [r for r in launcher.ranks() if r.info["environ"]["SLURM_PROCID"] == str(node)]

    return wait_for(find)[0]


def test_a_sweep_outlives_its_launcher_an_edit_and_a_preemption(cluster, launcher):
    sweep = [*ON_SITE, "-m", "stages=[infer]", "infer.max_tokens=8", "engine.dtype=float32"]
    sweep += ["quant=fp8", "eplb=none,online", "cluster.max_jobs=2"]
    first = launcher.start(*sweep)
    assert "5 jobs are in the queue" in next(line for line in first.stdout if "queue" in line)
    submitted = dict(cluster.jobs("%i %k"))
    next(line for line in first.stdout if "running" in line)
    first.kill()
    source = launcher.folder / "checkout/bringup/pipeline/stages/infer.py"
    kept = source.read_text()
    source.write_text("raise SystemExit('edited')")

    rank_on(launcher, 1)
    cluster("srun", "--partition=urgent", "--nodes=2", "--exclusive", "--mem=1G", "true")
    source.write_text(kept)
    with (launcher.folder / "checkout/bringup/runtime/rank.py").open("a") as file:
        file.write("# in the keys of the engine's stages\n")
    output = finish(launcher.start(*sweep))
    assert "following the jobs with theirs" in output
    assert "was requeued, and resumes" in output

    *children, parent = runs = launcher.runs()
    assert [run.info.status for run in runs] == ["FINISHED"] * 3
    for run in children:
        assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert submitted[run.data.tags["infer/slurm_job_id"]].startswith("engine")
        history = launcher.client.get_metric_history(run.info.run_id, "convert/relative_error")
        assert len(history) == 1
    assert len(launcher.results("convert")) == 1

    on_nodes = [Path(each["infer"]["dir"]) for each in launcher.summary().values()]
    alone = launcher.run(
        "stages=[infer]", "infer.max_tokens=8", "engine.dtype=float32", "quant=fp8"
    )
    folders = [*on_nodes, Path(alone["infer"]["dir"])]
    assert len({(folder / "completions.jsonl").read_text() for folder in folders}) == 1


def test_a_rank_killed_on_the_second_node_fails_the_run(launcher):
    process = launcher.start(*ON_SITE, *ENDLESS)
    rank_on(launcher, 1).kill()
    output = finish(process, 1)
    assert "bench failed: EngineError: rank 1 died: killed by SIGKILL" in output
    assert Path(re.search("log: (.*)", output)[1]).is_file()
    assert launcher.runs()[0].info.status == "FAILED"


def test_a_failed_job_cancels_what_depends_on_it_and_no_other(cluster, launcher):
    for name in "ab":
        (launcher.folder / f"{name}.txt").write_text(f"{name}\n{name * 2}")
    sweep = [*ON_SITE, "-m", "stages=[place]", "eplb=static", "record.prompts=a.txt,b.txt"]
    sweep += ["cluster.partition=paused", "+cluster.jobs={place: {cpus-per-task: 1}}"]
    finish(launcher.start(*sweep, "detach=true"))
    (launcher.folder / "a.txt").write_text("edited while the job waits")
    release(cluster)
    (launcher.folder / "a.txt").write_text("a\naa")
    assert "record failed: a.txt has changed since the launch" in finish(launcher.start(*sweep), 1)
    assert [statuses(stages) for stages in launcher.summary().values()] == [
        {"record": "failed", "place": "planned"},
        {"record": "done", "place": "done"},
    ]
    assert not cluster.jobs()


def test_a_forced_stage_runs_once_however_often_it_is_attached_to(cluster, launcher):
    load = {"logical_count": [list(range(10))] * 2}
    (launcher.folder / "load.json").write_text(json.dumps(load))
    settings = ["stages=[place]", "eplb=static", "eplb.load=load.json", "ranks=2"]
    manifest = Path(launcher.run(*settings)["place"]["dir"], "manifest.json")
    sweep = [*ON_SITE, *settings, "cluster.partition=paused"]
    for force in "force=[place]", "force=[]":
        assert "1 jobs are in the queue" in finish(launcher.start(*sweep, force, "detach=true"))
    ((job, _),) = cluster.jobs()
    release(cluster)
    assert "0 jobs are in the queue" in finish(launcher.start(*sweep, "force=[place]"))
    assert json.loads(manifest.read_text())["machine"]["slurm_job_id"] == job
    tags = launcher.runs()[0].data.tags
    assert (tags["slurm_job_ids"], tags["place/status"]) == (job, "done")


def test_jobs_ask_for_their_own_resources_and_can_be_left_and_cancelled(cluster, launcher):
    sweep = [*ON_SITE, "engine.device=cuda", "cluster.ranks_per_node=2", "cluster.partition=paused"]
    sweep += ["ranks=4", "eplb=static", "stages=[bench]", "+cluster.jobs={record: {time: '7'}}"]
    sweep += ["record.tokens=33"]  # not cached by the tests before
    output = finish(launcher.start(*sweep, "detach=true"))
    assert sorted([k.split("-")[0], *rest] for k, *rest in cluster.jobs("%k %D %b %l")) == [
        ["engine", "2", "gres:gpu:2", "4:00:00"],
        ["place", "1", "N/A", "4:00:00"],
        ["record", "1", "gres:gpu:1", "7:00"],
    ]
    name = re.search(r"sweep (\w+):", output)[1]
    assert f"{name}: 3 pending" in launcher.manage("status").stdout
    assert "has jobs in the queue" in launcher.manage("clear", "all").stderr
    assert launcher.manage("cancel", name).stdout == "cancelled 3 jobs\n"
    assert launcher.runs()[0].info.status == "KILLED"

    process = launcher.start(*sweep)
    next(line for line in process.stdout if "queue" in line)
    cluster.empty()
    assert "record failed: its job was cancelled" in finish(process, 1)
    assert "sbatch refused" in finish(launcher.start(*sweep, "cluster.partition=absent"), 1)
