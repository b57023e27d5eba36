"""Starting, asking and stopping servers that are not ours."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest
import torch

from bringup.errors import InputError
from bringup.pipeline.engines.external import connected
from bringup.pipeline.engines.settings import EngineSettings, Preset
from bringup.pipeline.job import is_alive
from bringup.pipeline.setup import Eplb, Quant, Setup
from bringup.runtime.config import EngineConfig, ModelSource
from bringup.runtime.models import describe
from bringup.runtime.processes import EngineError
from bringup.runtime.query import Query
from bringup.runtime.request import Sampling
from tests.pipeline.launcher import Launcher, wait_for
from tests.tiny import granite_config, save_tiny

TRANSFORMERS = """
name: transformers
preset:
  command: [transformers, serve, "{{ checkpoint }}", --host=127.0.0.1, "--port={{ port }}"]
  model: "{{ checkpoint }}"
"""

# It has a worker, hangs up on its first completion, and dies when asked to.
STUB = """
import json, os, subprocess, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/health" else 503)
        self.end_headers()

    def do_POST(self):
        bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if bodies[-1]["prompt"] == "die":
            os._exit(3)
        if len(bodies) > 1:
            self.send_response(200)
            self.end_headers()
            text = json.dumps([os.environ.get("KEPT"), os.environ.get("UNSET"), worker.pid])
            usage = {"prompt_tokens": 1, "completion_tokens": 1}
            self.wfile.write(json.dumps({"choices": [{"text": text}], "usage": usage}).encode())

bodies, worker = [], subprocess.Popen(["sleep", "60"])
HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def stub(folder, script=STUB, program=sys.executable, minutes=1.0, **fields):
    command = [program, "{{ folder }}/stub.py", "{{ port }}"]
    preset = Preset(command, files={"stub.py": script}, **fields)
    engine = EngineSettings("stub", start_minutes=minutes, preset=preset)
    config = granite_config().to_dict()
    model = ModelSource(describe(config), folder)
    setup = Setup("m", config, model, "", {}, Quant(), Eplb(), 1, "cpu", engine=engine)
    return connected(setup, EngineConfig(model), None, folder)


def ask(server, prompt):
    return server.generate([Query(prompt, Sampling(1))], lambda done, total: None)[0].text


def test_a_server_gets_its_environment_and_is_stopped_with_its_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("UNSET", "inherited")
    with stub(tmp_path, env={"KEPT": "{{ name }}", "UNSET": ""}) as server:
        kept, unset, pid = json.loads(ask(server, "hello"))
        worker = psutil.Process(pid)
        started = [worker, worker.parent()]
    assert (kept, unset) == ("m", None)
    wait_for(lambda: not any(map(is_alive, started)), 10)


def test_a_server_that_dies_is_named_and_leaves_no_worker(tmp_path):
    with pytest.raises(EngineError, match="server ended: exit status 3"), stub(tmp_path) as server:
        worker = psutil.Process(json.loads(ask(server, "hello"))[2])
        ask(server, "die")
    wait_for(lambda: not is_alive(worker), 10)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"script": "exit(2)"}, EngineError, "stub server ended: exit status 2"),
        ({"health": "/never", "minutes": 0.01}, EngineError, "not healthy in engine.start_minutes"),
        ({"program": "no-such-server"}, InputError, "cannot start no-such-server"),
    ],
)
def test_a_server_that_does_not_start(tmp_path, settings, error, message):
    with pytest.raises(error, match=message), stub(tmp_path, **settings):
        pass


def test_a_site_preset_runs_transformers_serve(tmp_path):
    from transformers import AutoTokenizer

    launcher = Launcher(tmp_path)
    launcher.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    model = save_tiny("granite", launcher.checkpoint)
    (tmp_path / "site/engine").mkdir(parents=True)
    (tmp_path / "site/engine/transformers.yaml").write_text(TRANSFORMERS)
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "Two and two make"}))
    launcher.run(
        "--config-dir=site",
        "engine=transformers",
        "engine.args=['--dtype=float32']",
        "stages=[infer]",
        "infer.prompts=prompts.jsonl",
        "infer.max_tokens=6",
    )
    assert not launcher.processes()
    (result,) = launcher.results("infer")
    row = json.loads((result / "completions.jsonl").read_text())
    tokenizer = AutoTokenizer.from_pretrained(launcher.checkpoint)
    prompt = tokenizer.encode(row["prompt"])
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=6)[0, len(prompt) :]
    assert row["completion"] == tokenizer.decode(expected, skip_special_tokens=True)
    assert row["prompt_tokens"] == len(prompt)
