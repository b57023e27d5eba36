"""Configs, keys and refusals: all that happens before a job starts."""

import json
import os
import re
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore

from bringup.errors import InputError
from bringup.pipeline import fit, machine
from bringup.pipeline.cli import expand, quoted
from bringup.pipeline.cluster.local import Local
from bringup.pipeline.config import parse, schema
from bringup.pipeline.job import EVENTS, Job, read_events
from bringup.pipeline.launch import launch
from bringup.pipeline.plan import make_plan
from bringup.pipeline.redaction import redact, redact_settings
from bringup.pipeline.store import Store
from bringup.pipeline.sweep import Member, tasks_of
from tests.checkpoints import FP8, converted, rewrite
from tests.tiny import save_tiny

H200 = "NVIDIA H200, 143771, 580.65"


@pytest.fixture(autouse=True)
def offline_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(fit, "host_memory", lambda: 24 * 2**30)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    install_gpus(0)
    ConfigStore.instance().store("schema", schema())
    with initialize_config_module("bringup.conf", version_base="1.3"):
        yield


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    save_tiny("granite", folder := tmp_path_factory.mktemp("tiny"))
    return folder


@pytest.fixture
def tiny(saved):
    shutil.copytree(saved, "tiny")
    return "model=custom model.path=tiny"


def install_gpus(count, kind=H200):
    rows = "".join(f"echo '{i}, GPU-{i}abc, {kind}'\n" for i in range(count))
    Path("nvidia-smi").write_text(f"#!/bin/sh\n{rows or 'exit 6'}")
    Path("nvidia-smi").chmod(0o755)


def plan(overrides=""):
    return make_plan(parse(compose("config", overrides.split())), Store(Path("work")), "run")


def keys(overrides):
    return {step.name: step.key for step in plan(overrides).steps if step.key}


def refusal(overrides):
    made = plan(overrides)
    return fit.misfit(made) or fit.disk_misfit([made], Path("work"))


@pytest.mark.parametrize(
    ("recipe", "billions", "active_experts"),
    [
        ("granite_1b", 1.3, 8),
        ("qwen3_5_35b", 35, 8),
        ("qwen3_5_122b", 122, 8),
        ("qwen3_5_397b", 397, 10),
        ("qwen3_30b", 30.5, 8),
        ("gpt_oss_20b", 21, 4),
        ("gpt_oss_120b", 117, 4),
        ("deepseek_v3", 671, 8),
    ],
)
def test_recipes_have_their_published_size(recipe, billions, active_experts):
    made = plan(f"model={recipe} quant=bf16 eplb=none ranks=1")
    setup = made.setup
    assert fit.rank_bytes(setup, made.engine) / 2e9 == pytest.approx(billions, rel=0.03)
    assert setup.architecture.moe.top_k == active_experts


def test_random_weights_as_stored_take_the_formats_that_the_config_declares():
    made = plan("model=deepseek_v3 model.weights=random quant=source")
    assert made.engine.model.weights.formats == {"projection": "fp8", "expert": "fp8"}


def test_the_command_line_beats_the_recipe():
    for overrides, expected in {
        "": ("fp8", "static", 2),
        "quant=bf16 eplb=none ranks=3": ("bf16", "none", 3),
    }.items():
        setup = plan(overrides).setup
        assert (setup.quant.name, setup.eplb.name, setup.ranks) == expected


def test_random_weights_on_an_offline_gpu():
    install_gpus(1)
    made = plan("model=qwen3_5_35b model.weights=random eplb=none ranks=1 stages=[bench,tune]")
    assert [step.name for step in made.pending] == ["record", "tune", "bench"]
    assert [step.name for step in made.pending[-1].inputs] == ["tune"]
    assert (made.engine.device, made.engine.model.weights.formats["expert"]) == ("cuda", "fp8")
    assert not made.needs_download
    assert fit.misfit(made) is None


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"hidden_size": 2080}, "a hidden size in 64s, not 2080"),
        ({"head_dim": 96}, "attention heads whose size is a power of two from 16 up, not 96"),
        ({"linear_key_head_dim": 16, "linear_value_head_dim": 16}, "DeltaNet heads .* not 16"),
    ],
)
def test_sizes_that_the_kernels_would_get_wrong_are_refused(sizes, cause):
    install_gpus(1)
    run = "model=qwen3_5_35b model.weights=random model.layers=4 quant=bf16 stages=[bench] "
    run += " ".join(f"model.config.text_config.{name}={size}" for name, size in sizes.items())
    assert re.search(cause, refusal(run))
    assert refusal(f"{run} engine.dtype=float32") is None


@pytest.mark.parametrize("recipe", ["deepseek_v3", "gpt_oss_120b", "qwen3_30b", "qwen3_5_397b"])
def test_the_kernels_take_the_recipes_sizes(recipe):
    install_gpus(1)
    assert refusal(f"model={recipe} model.weights=random model.layers=4 ranks=1") is None


def test_the_default_recipe_runs_beside_one_gpu():
    install_gpus(1)
    assert plan().setup.device == "cpu"
    assert "too many ranks" in refusal("engine.device=cuda")


@pytest.mark.parametrize(
    ("selection", "count"),
    [("", 0), ("-1", 0), ("2", 1), ("3, 0", 2), ("0,9,1", 1), ("GPU-1a,GPU-2abc", 2), ("MIG-7", 1)],
)
def test_cuda_visible_devices(selection, count, monkeypatch):
    install_gpus(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
    assert len(machine.visible_gpus()) == count


def test_a_gpu_that_hides_its_memory_is_not_refused():
    install_gpus(1, "NVIDIA GB10, [N/A], 580.65")
    assert refusal("model=qwen3_5_35b model.weights=random") is None


@pytest.mark.parametrize("gpus", [0, 1])
def test_what_is_suggested_for_a_model_too_large_fits(gpus):
    install_gpus(gpus)
    message = refusal("model=qwen3_5_397b ranks=1")
    assert "too large for memory" in message
    assert "ranks=1" in refusal("model=qwen3_5_397b").partition("Try")[2]
    assert ("ranks=4 on 4 such GPUs" in message) == bool(gpus)
    layers = int(re.search(r"model.layers=(\d+)", message)[1])
    cut = "model=qwen3_5_397b ranks=1 model.weights=random model.layers="
    assert refusal(f"{cut}{layers}") is None
    assert refusal(f"{cut}{layers + 1}") is not None


def test_only_a_family_s_own_formats_are_suggested():
    install_gpus(1)
    assert "Try quant=mxfp4" in refusal("model=gpt_oss_120b quant=bf16")


def test_a_ready_placement_does_not_hide_a_lack_of_memory():
    rows = [[*range(512), *range(64)]] * 60
    Path("map.json").write_text(json.dumps({"physical_to_logical_map": rows}))
    assert "too large for memory" in refusal("model=qwen3_5_397b eplb.placement=map.json")


def test_the_download_and_the_conversion_share_a_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=80e9))
    assert refusal("model=qwen3_5_35b stages=[record]") is None
    assert "too large for the disk" in refusal("model=qwen3_5_35b stages=[convert]")


@pytest.mark.parametrize(
    ("change", "rerun"),
    [
        ("eplb=none", {"infer"}),
        ("eplb=online", {"place", "infer"}),
        ("eplb=online eplb.layer_updates_per_iter=0", set()),
        ("ranks=1", {"place", "infer"}),
        ("quant=bf16", {"infer"}),
        ("engine.dtype=float32", {"infer"}),
        ("record.tokens=9", {"record", "place", "infer"}),
        ("model.seed=1 cluster.timeout_minutes=5 bench.requests=3", set()),
    ],
)
def test_a_change_reruns_only_what_it_affects(tiny, change, rerun):
    base = f"{tiny} quant=fp8 eplb=static ranks=2 stages=[infer]"
    before, after = keys(base), keys(f"{base} {change}")
    assert {name for name in after if after[name] != before[name]} == rerun


def test_routing_skew_reaches_the_engine_and_every_key(tiny):
    base = f"{tiny} model.weights=random eplb=static ranks=2 stages=[tune,bench]"
    skewed = f"{base} model.routing_skew=0.25"
    assert plan(skewed).engine.model.weights.routing_skew == 0.25
    before, after = keys(base), keys(skewed)
    assert {name for name in after if after[name] != before[name]} == {"record", "place", "bench"}


def test_files_are_keyed_by_content(tiny):
    for name in ("a.txt", "b.txt"):
        Path(name).write_text("one\n")
    base = f"{tiny} stages=[record] record.prompts="
    first = keys(f"{base}a.txt")
    assert keys(f"{base}b.txt") == first
    Path("b.txt").write_text("two\n")
    assert keys(f"{base}b.txt") != first
    with Path("tiny/model.safetensors").open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\x01\x02")
    assert keys(f"{base}a.txt") != first


def test_a_hub_checkpoint_is_keyed_by_its_commit(saved):
    repo, found = Path("hub/models--some--tiny"), []
    (repo / "refs").mkdir(parents=True)
    overrides = "model=custom model.path=some/tiny stages=[record]"
    for commit in ("a" * 40, "b" * 40):
        shutil.copytree(saved, repo / "snapshots" / commit)
        (repo / "refs/main").write_text(commit)
        assert not plan(overrides).needs_download
        found.append(keys(overrides))
    assert found[0] != found[1]
    assert keys(f"{overrides} model.revision={'a' * 40}") == found[0]
    (repo / "snapshots" / commit / "model.safetensors").unlink()
    assert plan(overrides).needs_download


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("+bench.concurency=4", "concurency"),
        ("stages=[bnech]", "bnech is not one of"),
        ("stages=[]", "stages is empty"),
        ("ranks=0", "ranks=0"),
        ("eplb=online eplb.layer_updates_per_iter=-1", "layer_updates_per_iter=-1 must be"),
        ("eplb=static eplb.placement=absent.npz", "absent.npz: No such file"),
        ("model.weights=rand", "rand is not one of"),
        ("model.routing_skew=0.25", "routing_skew=0.25 needs model.weights=random"),
        ("model.weights=random model.routing_skew=-1", "routing_skew=-1 must be from 0 to 2"),
        ("model.weights=random model.routing_skew=nan", "routing_skew=nan must be"),
        ("model.weights=random model.routing_skew=25", "routing_skew=25 must be"),
        ("model.layers=3", "cannot keep 3 layers"),
        ("model.path=null", "set model.path"),
        ("model.path=/no/such", "no such folder"),
        ("model.path=no/such", "not a local folder"),
        ("model.path=tiny/config.json", "is a file"),
        ("engine.device=cuda", "no GPU"),
        ("record.prompts=absent.txt", "absent.txt"),
        ("engine.max_length=100", "bench: input_tokens and output_tokens come to 514"),
    ],
)
def test_bad_settings_name_their_cause(tiny, overrides, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        plan(f"{tiny} {overrides}")


def test_bad_checkpoints_name_their_cause(tiny):
    os.truncate("tiny/tokenizer.json", 100)
    assert plan(f"{tiny} quant=fp8 stages=[convert]").pending
    with pytest.raises(InputError, match="cannot read the tokenizer"):
        plan(tiny)
    os.truncate("tiny/model.safetensors", 100_000)
    with pytest.raises(InputError, match="truncated"):
        plan(tiny)
    Path("tiny/config.json").write_text(json.dumps({"model_type": "llama"}))
    with pytest.raises(InputError, match="unsupported architecture 'llama'"):
        plan(tiny)


def test_passwords_in_uris_are_hidden():
    assert redact("at postgresql://me:p@ss@db:5432/runs") == "at postgresql://***@db:5432/runs"


def test_a_nan_scale_is_refused_before_any_job(saved):
    name = "model.layers.0.self_attn.o_proj.weight_scale_inv"
    rewrite(converted(saved, Path("fp8"), FP8), Path("nan"), lambda t: t[name].fill_(float("nan")))
    with pytest.raises(InputError, match=f"{name} is NaN"):
        plan("model=custom model.path=nan quant=source stages=[convert]")


def test_the_rule_keys_the_conversion_and_not_the_recording(tiny):
    mse, by_max = (keys(f"{tiny} quant=nvfp4 quant.rule={rule}") for rule in ("mse", "max"))
    assert mse["record"] == by_max["record"] and mse["convert"] != by_max["convert"]


@pytest.mark.parametrize("overrides", ["quant=mxfp4", "quant=nvfp4 model.weights=random"])
def test_stored_activation_scales_must_exist(tiny, overrides):
    with pytest.raises(InputError, match="needs a checkpoint with input scales"):
        plan(f"{tiny} engine.activations=stored {overrides}")


@pytest.mark.parametrize(
    ("setting", "logged"),
    [
        ("export TOKEN=a,b N=2", "export TOKEN=*** N=2"),
        ("DB_PASSWORD='a b'; x", "DB_PASSWORD=***; x"),
        ('WANDB_API_KEY="a \\" b"', "WANDB_API_KEY=***"),
        ("--api-key=k", "--api-key=***"),
        ("HF_TOKEN=$(cat ~/.token)", "HF_TOKEN=$(cat ~/.token)"),
        ({"HF_TOKEN": "a", "tokens": "b"}, {"HF_TOKEN": "***", "tokens": "b"}),
    ],
)
def test_secrets_in_settings_are_hidden(setting, logged):
    assert redact_settings({"setup": [setting]}) == {"setup": [logged]}


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("cluster.timeout_minutes=null", "must be set"),
        ("+cluster.jobs={convert:{time:7200}}", "in quotes"),
        ("+cluster.sbatch={job_name:x}", "--job-name is set by bringup"),
        ("cluster.setup=['TOKEN=***']", "masked"),
        ("cluster.name=local cluster.partition=gpu", "partition needs cluster=slurm"),
    ],
)
def test_slurm_settings_that_would_go_wrong_are_refused(override, cause):
    with pytest.raises(InputError, match=cause):
        plan(f"cluster=slurm {override}")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("stages=[gsm8k] engine.cache_tokens=128", "gsm8k generates 256 tokens"),
        ("stages=[gsm8k] gsm8k.protocol=chat", "needs a chat template"),
        ("engine=url engine.url=http://127.0.0.1:1 model.layers=1", "needs engine=native"),
    ],
)
def test_what_would_fail_after_loading_is_refused_first(tiny, overrides, cause):
    Path("tiny/chat_template.jinja").unlink()
    with pytest.raises(InputError, match=cause):
        plan(f"{tiny} {overrides}")


def test_a_job_notices_that_its_checkpoint_has_changed(tiny):
    made = plan(f"{tiny} quant=fp8 stages=[convert]")
    made.steps[0].require_same_files(made.setup, store := Store(Path("work")))
    os.utime("tiny/model.safetensors", (1, 1))
    with pytest.raises(InputError, match="tiny has changed since the launch"):
        made.steps[0].require_same_files(made.setup, store)


def test_a_full_disk_is_named(tiny, monkeypatch):
    monkeypatch.setattr("bringup.pipeline.launch._run", lambda *_: None)
    config = parse(compose("config", f"{tiny} stages=[infer] summary=/dev/full".split()))
    with pytest.raises(InputError, match="cannot write to /dev/full: No space"):
        launch({"": config}, [])


def test_a_stage_that_fills_the_disk_names_its_folder(tiny, monkeypatch):
    made = plan(f"{tiny} stages=[record]")
    monkeypatch.setattr(
        type(made.steps[0].stage), "run", lambda *_: Path("/dev/full").write_text("x")
    )
    with pytest.raises(InputError):
        Job(made.steps, made.setup, made.engine, Path())._run_all()
    assert "cannot write to work/artifacts/record: No space" in read_events(Path())[0][-1]["text"]


def test_an_event_that_a_full_disk_cut_short_is_dropped():
    error = {"kind": "error", "text": '{"kind": 1}'}
    Path(EVENTS).write_text('{"kind": "progr' + json.dumps(error) + "\n")
    assert read_events(Path())[0] == [error]


def sweep(overrides):
    store = Store(Path("work"))
    configs = {
        name: parse(compose("config", own)) for name, own in expand(overrides.split()).items()
    }
    return [Member(name, each, make_plan(each, store, "run")) for name, each in configs.items()]


def test_the_evening_sweep_converts_twice_on_one_gpu():
    tasks = tasks_of(
        sweep("cluster=slurm model=qwen3_5_397b quant=fp8,nvfp4 eplb=none,static,online")
    )
    assert Counter((task.kind, *task.resources) for task in tasks) == {
        ("gate", 1, 1, 0): 3,
        ("record", 1, 1, 1): 1,
        ("convert", 1, 1, 1): 2,
        ("place", 1, 1, 0): 2,
        ("tune", 1, 1, 1): 4,
        ("engine", 1, 4, 4): 6,
    }
    for index, task in enumerate(tasks):
        assert set(task.after) <= set(tasks[:index])
    assert [other.kind for other in tasks[-2].after] == ["convert", "place", "tune"]


@pytest.mark.parametrize("path", ["my work", "~/données", "it's (2)", "lr=0.1", "a\\b#c"])
def test_a_path_needs_no_quotes_of_hydras(path):
    assert parse(compose("config", [quoted(f"workdir={path}")])).workdir == path
    assert len(expand([quoted(f"workdir={path},other")])) == 2


def test_a_setup_line_can_have_a_shell_variable():
    config = parse(compose("config", ["cluster=slurm", r"cluster.setup=['cd \${HOME}']"]))
    assert config.cluster.setup == ["cd ${HOME}"]
    with pytest.raises(InputError, match="write a shell's variable as"):
        plan("cluster=slurm cluster.setup=['${HOME}']")


def test_a_sweep_is_named_by_what_varies_and_has_a_limit():
    assert expand(["a=1,2", "b=[3,4]", "+c='x,y'"]) == {
        f"a={a}": [f"a={a}", "b=[3,4]", "+c='x,y'"] for a in (1, 2)
    }
    with pytest.raises(InputError, match="from 1 to 1,000 members"):
        expand(["a=range(0,1000000000)"])


def test_a_cluster_run_that_cannot_fit_is_told_how_many_ranks_would():
    message = refusal("cluster=slurm cluster.gpu_memory_gib=79 model=qwen3_5_397b")
    assert "ranks=8 on 8 such GPUs" in message
    with pytest.raises(InputError, match="do not divide evenly among 2 nodes"):
        plan("cluster=slurm model=qwen3_5_397b ranks=9 eplb=none")


def test_the_forecast_agrees_with_what_an_h200_held():
    """As `benchmarks.rank_share step` measured it."""
    settings = "quant=nvfp4 engine.max_sequences=128 engine.cache_tokens=49152"
    parts = fit.memory_per_rank(plan(f"cluster=slurm model=qwen3_5_397b {settings}"))
    assert (parts["weights"] + parts["spare slots"]) / 2**30 == pytest.approx(75.21, rel=0.01)
    assert (parts["KV cache"] + parts["recurrent state"]) / 2**30 == pytest.approx(26.55, rel=0.01)


def test_local_jobs_never_share_a_gpu(monkeypatch):
    install_gpus(3)
    members = sweep(
        "model=qwen3_5_35b model.weights=random stages=[bench] ranks=2,1 bench.seed=0,1"
    )
    taken, tasks = [], tasks_of(members)
    monkeypatch.setattr(Local, "_submit", lambda _, task, gpus, locks: taken.append((gpus, locks)))
    for launcher in range(2):
        Local(Path("work"), Path(f"logs{launcher}")).start(tasks)
    assert [gpus for gpus, _ in taken] == [["GPU-0abc", "GPU-1abc"], ["GPU-2abc"]]
