"""What the presets would start, and what they refuse. None of their engines runs here."""

import json
import re
from pathlib import Path

import pytest
import yaml
from huggingface_hub import constants
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore

from bringup.errors import InputError
from bringup.pipeline import fit, plan
from bringup.pipeline.config import parse, schema
from bringup.pipeline.engines.templates import render
from bringup.pipeline.machine import Gpu
from bringup.pipeline.store import Store
from bringup.runtime.eplb import files

QWEN, GPT_OSS = "model=qwen3_5_35b ranks=4", "model=gpt_oss_20b ranks=2"
GRANITE = "model=granite_1b engine.device=cuda eplb=none"
VLLM_FILE = "E=64,N=512,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json"
SGLANG_FILE = f"configs/triton_3_8_0/{VLLM_FILE.replace('128,', '128, ')}"


@pytest.fixture(autouse=True)
def offline_machine_with_gpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(plan, "visible_gpus", lambda: [Gpu("NVIDIA H200", 140 << 30, "580")] * 8)
    ConfigStore.instance().store("schema", schema())
    with initialize_config_module("bringup.conf", version_base="1.3"):
        yield


def planned(*overrides):
    # Of two values for one setting, the later counts.
    words = dict(word.split("=", 1) for word in " ".join(overrides).split())
    config = compose("config", ["stages=[bench]", *map("=".join, words.items())])
    return plan.make_plan(parse(config), Store(Path("work")), "run")


def rendered(*overrides, gpu="NVIDIA H200"):
    setup = planned(*overrides).setup
    return render(setup, "/my model", Path("/my place"), Path("/job"), 8123, gpu)


def tuned(name, **keys):
    (file := Path("tuned", name)).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"1": {"BLOCK_SIZE_M": 16}, **keys}))
    return "engine.tuned=tuned"


def test_a_setting_that_only_the_model_s_name_reads_is_taken():
    named = "engine.preset.model='{{engine.model}}' engine.model=mine"
    assert rendered(QWEN, "engine=vllm", named).model == "mine"


def test_vllm():
    made = rendered(QWEN, "engine=vllm engine.tp=2 eplb=online engine.args=[-O1]")
    assert made.command == [
        "vllm",
        "serve",
        "/my model",
        "--host=127.0.0.1",
        "--port=8123",
        "--served-model-name=Qwen/Qwen3.5-35B-A3B",
        "--generation-config=vllm",
        "--tensor-parallel-size=2",
        "--data-parallel-size=2",
        "--enable-expert-parallel",
        "--max-model-len=40960",
        "--max-num-seqs=256",
        "--max-num-batched-tokens=8192",
        "--enable-eplb",
        '--eplb-config={"num_redundant_experts": 32}',
        "-O1",
    ]
    assert (made.model, made.all_tokens) == ("Qwen/Qwen3.5-35B-A3B", 0)
    assert made.env["VLLM_TUNED_CONFIG_FOLDER"] == ""
    plain = " ".join(rendered(QWEN, "engine=vllm engine.ep=1").command)
    assert "expert" not in plain and "eplb" not in plain


def test_sglang():
    static = rendered(QWEN, "engine=sglang engine.tp=2 eplb=static")
    assert static.command == [
        "sglang",
        "serve",
        "--model-path=/my model",
        "--host=127.0.0.1",
        "--port=8123",
        "--served-model-name=Qwen/Qwen3.5-35B-A3B",
        "--sampling-defaults=openai",
        "--tp-size=4",
        "--attn-dp-size=2",
        "--ep-size=4",
        "--context-length=40960",
        "--max-running-requests=512",
        "--chunked-prefill-size=16384",
        f"--init-expert-location=/my place/{files.SGLANG}",
        "--ep-num-redundant-experts=32",
    ]
    assert static.all_tokens == -1
    online = rendered(QWEN, "engine=sglang engine.tp=2 eplb=online").command
    assert online == [*static.command, "--enable-eplb", "--eplb-rebalance-layers-per-chunk=2"]


def test_trtllm():
    made = rendered(QWEN, "engine=trtllm eplb=static quant=nvfp4")
    assert made.command == [
        "trtllm-serve",
        "serve",
        "/my model",
        "--host=127.0.0.1",
        "--port=8123",
        "--served_model_name=Qwen/Qwen3.5-35B-A3B",
        "--tp_size=4",
        "--enable_attention_dp",
        "--ep_size=4",
        "--max_seq_len=40960",
        "--max_batch_size=256",
        "--max_num_tokens=8192",
        "--enable_chunked_prefill",
        "--no-telemetry",
        "--config=/job/trtllm.yaml",
    ]
    assert made.all_tokens == 0
    options = yaml.safe_load(made.files["trtllm.yaml"])
    assert options == {"moe_config": {"load_balancer": f"/my place/{files.TENSORRT_LLM}"}}
    plain = " ".join(rendered(GPT_OSS, "engine=trtllm engine.tp=2").command)
    assert "attention_dp" not in plain and "--config" not in plain


@pytest.mark.parametrize(
    ("engine", "file", "variable", "flag"),
    [
        ("vllm", VLLM_FILE, "VLLM_TUNED_CONFIG_FOLDER", "--moe-backend=triton"),
        ("sglang", SGLANG_FILE, "SGLANG_MOE_CONFIG_DIR", "--moe-runner-backend=triton"),
    ],
)
def test_a_tuned_file_must_be_the_one_that_the_engine_reads(engine, file, variable, flag):
    run = f"{QWEN} engine={engine} {tuned(SGLANG_FILE if engine == 'vllm' else VLLM_FILE)}"
    with pytest.raises(InputError, match=r"has no .*E=64,N=512"):
        planned(run)
    tuned(file)
    made = rendered(run)
    assert flag in made.command and made.env[variable] == str(Path("tuned").resolve())
    for change, gpu, reason in [
        ("", "NVIDIA B200", "has no .*device_name=NVIDIA_B200,"),
        ("engine.ep=1", "NVIDIA H200", "has no .*E=256,N=128,"),
        ("eplb=online", "NVIDIA H200", "has no .*E=72,N=512,"),
        ("quant=bf16", "NVIDIA H200", r"has no .*device_name=\*.json"),
        ("quant=nvfp4", "NVIDIA H200", "not for nvfp4"),
    ]:
        with pytest.raises(InputError, match=reason):
            rendered(run, change, gpu=gpu)


def test_only_vllm_takes_a_triton_version_or_another_kind_of_h200():
    tuned(VLLM_FILE, triton_version="3.8.0")
    setting = tuned(SGLANG_FILE, triton_version="3.8.0")
    rendered(QWEN, "engine=vllm", setting, gpu="NVIDIA H200 NVL")
    with pytest.raises(InputError, match="the key triton_version"):
        planned(QWEN, "engine=sglang", setting)


@pytest.mark.parametrize(
    ("model", "overrides", "reason"),
    [
        (QWEN, "vllm engine.device=cpu", "needs GPUs"),
        (QWEN, "vllm engine.ep=2", "engine.ep must be 1, or all 4"),
        (QWEN, "vllm engine.max_step_tokens=128", "at least engine.max_sequences"),
        (QWEN, "vllm ranks=8 engine.tp=8", "FP8 blocks"),
        (QWEN, "vllm eplb=static", "takes no placement"),
        (QWEN, "vllm eplb=online eplb.load=load.json", "takes no placement"),
        (QWEN, "vllm eplb=online quant=mxfp4", "rebalances only"),
        (GPT_OSS, "vllm eplb=online", "rebalances only"),
        (QWEN, "vllm eplb=online engine.ep=1", "engine.ep above 1"),
        (QWEN, "sglang engine.device=cpu", "needs GPUs"),
        (QWEN, "sglang quant=mxfp4", "cannot load qwen3_5_moe with mxfp4"),
        (GRANITE, "sglang engine.tp=2", "cannot load granitemoe with fp8"),
        (GRANITE, "sglang quant=bf16", "no data-parallel attention"),
        (QWEN, "sglang ranks=3", "must divide the 256 experts"),
        (QWEN, "sglang ranks=8", "FP8 blocks"),
        (GPT_OSS, "sglang eplb=static", "only Qwen"),
        (QWEN, "sglang eplb=static engine.ep=2", "engine.ep equal"),
        (QWEN, "trtllm engine.device=cpu", "needs GPUs"),
        (GRANITE, "trtllm", "no Granite"),
        ("model=qwen3_30b", "trtllm quant=mxfp4", "no rule for"),
        (QWEN, "trtllm engine.tp=2", "engine.tp must be 1, or all 4"),
        (QWEN, "trtllm eplb=static engine.tp=4", "a placement needs"),
        (QWEN, "trtllm engine.tuned=tuned", "would ignore engine.tuned"),
        (QWEN, "vllm engine.tuned=tuned", "no folder with JSON"),
        (QWEN, "vllm engine.tp=3", "must divide ranks=4"),
        (QWEN, "vllm ranks=3 engine.tp=3", "must divide the 16 heads"),
        (QWEN, "vllm engine.cache_tokens=4096", "would ignore engine.cache_tokens"),
        (QWEN, "vllm eplb=online eplb.window_tokens=9", "would ignore eplb.window_tokens"),
        (QWEN, "vllm model.weights=random", "not random weights"),
        (QWEN, "vllm cluster=slurm ranks=16", "one node only"),
        (QWEN, "native engine.tp=2", "would ignore engine.tp"),
        (QWEN, "native engine.name=x engine.preset.command=[x]", "would ignore ranks=4"),
        (QWEN, "native engine.name=x engine.preset.command=[x] ranks=1 eplb=static", "ignore eplb"),
        (QWEN, "vllm engine.preset.command=['{{typo}}']", "bad template: 'typo' is undefined"),
        (QWEN, "url", "needs engine.url"),
        (QWEN, "url engine.url=http://me:key@127.0.0.1", "BRINGUP_API_KEY"),
    ],
)
def test_refusals(model, overrides, reason):
    with pytest.raises(InputError, match=re.escape(reason)):
        planned(model, f"engine={overrides}")


def test_a_server_must_be_installed():
    assert "needs vllm, which is not on the PATH" in fit.misfit(planned(QWEN, "engine=vllm"))
