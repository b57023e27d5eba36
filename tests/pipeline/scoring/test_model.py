"""Our scoring, in process and over HTTP, against lm-eval's own entry point and its `hf` backend."""

import asyncio
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import datasets
import lm_eval
import lm_eval.tasks
import pytest
from lm_eval.models.huggingface import HFLM
from transformers import AutoTokenizer

from bringup.errors import InputError
from bringup.pipeline.engines.external import External
from bringup.pipeline.engines.preset import Server
from bringup.pipeline.engines.settings import EngineSettings
from bringup.pipeline.scoring.harness import load_gsm8k, load_tasks, merge_samples, score
from bringup.pipeline.scoring.model import EngineModel
from bringup.pipeline.scoring.problems import SAMPLE, read_folder
from bringup.runtime.config import EngineConfig, ModelSource
from bringup.runtime.engine import Engine
from bringup.runtime.models import describe
from bringup.runtime.server.app import serving
from tests.tiny import save_tiny

pytestmark = pytest.mark.xdist_group("scoring")
MAX_LENGTH = 1000  # cuts every prompt of five shots, and none of one
STOCK = Path(lm_eval.tasks.__file__).parent
PIQA = [{"goal": f"Wet {n} cats ", "sol1": "dry", "sol2": "Süd", "label": n % 2} for n in range(4)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    model = save_tiny("granite", folder := tmp_path_factory.mktemp("tiny"))
    source = ModelSource(describe(model.config.to_dict()), folder)
    config = EngineConfig(source, dtype="float32", max_length=MAX_LENGTH, cache_tokens=4096)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    hf = HFLM(model, tokenizer=tokenizer, max_length=MAX_LENGTH, enable_thinking=False)
    with Engine(config) as engine:
        yield SimpleNamespace(engine=engine, hf=hf)


@pytest.fixture(params=["native", "url"])
def engine(request, tiny, monkeypatch):
    if request.param == "native":
        yield tiny.engine
        return
    monkeypatch.setenv("BRINGUP_API_KEY", "key")
    with served(tiny.engine) as url:
        yield External(SimpleNamespace(engine=EngineSettings("url")), Server(f"{url}/v1/", None))


@contextmanager
def served(engine):
    urls, ready, done = [], threading.Event(), threading.Event()

    async def serve():
        async with serving(engine, "tiny", key="key") as url:
            urls.append(url)
            ready.set()
            await asyncio.to_thread(done.wait)

    (thread := threading.Thread(target=engine.run, args=[serve()])).start()
    try:
        assert ready.wait(60)
        yield urls[0]
    finally:
        done.set()
        thread.join()


def offline(monkeypatch, task, rows):
    """Gives lm-eval these rows, and has it index only this task."""
    splits = {split: datasets.Dataset.from_list(each) for split, each in rows.items()}
    monkeypatch.setattr(datasets, "load_dataset", lambda **_: splits)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    return partial(lm_eval.tasks.TaskManager, include_path=STOCK / task, include_defaults=False)


def theirs(tiny, manager, task, **options):
    results = lm_eval.simple_evaluate(tiny.hf, tasks=[task], task_manager=manager(), **options)
    return results["samples"][task]


def ours(engine, loaded, limit, chat=False):
    (samples,) = score(EngineModel(engine, lambda *_: None, chat), loaded, limit)[
        "samples"
    ].values()
    return samples


def test_prompts_and_completions_equal_the_hf_backends(tiny, monkeypatch):
    manager = offline(monkeypatch, "gsm8k", problems := read_folder(SAMPLE))
    rows = merge_samples(ours(tiny.engine, load_gsm8k(problems), 2))
    assert all(row["completion"] for row in rows)
    assert rows == merge_samples(theirs(tiny, manager, "gsm8k", limit=2))


def test_the_chat_protocol_equals_the_hf_backends(tiny, engine, monkeypatch):
    problems = {
        split: [{"question": f"{n}+1?", "answer": "#### 1"} for n in range(6)]
        for split in ("train", "test")
    }
    manager = offline(monkeypatch, "gsm8k", problems)
    (row,) = merge_samples(ours(engine, load_gsm8k(problems, chat=True), 1, chat=True))
    options = {"apply_chat_template": True, "fewshot_as_multiturn": True}
    options["gen_kwargs"] = {"max_gen_toks": 512}
    (expected,) = merge_samples(theirs(tiny, manager, "gsm8k", limit=1, **options))
    assert row["completion"] == expected["completion"] != ""


@pytest.mark.parametrize("shots", [None, 2])
def test_log_likelihoods_equal_the_hf_backends(tiny, engine, monkeypatch, shots):
    manager = offline(monkeypatch, "piqa", {"train": PIQA, "validation": PIQA})
    expected = theirs(tiny, manager, "piqa", num_fewshot=shots)
    monkeypatch.setattr(lm_eval.tasks, "TaskManager", manager)
    for got, want in zip(ours(engine, load_tasks(["piqa"], shots), None), expected, strict=True):
        assert (got["prompt_hash"], got["acc"]) == (want["prompt_hash"], want["acc"])
        for own, other in zip(got["filtered_resps"], want["filtered_resps"], strict=True):
            assert own == (pytest.approx(other[0], abs=1e-4), other[1])
    with pytest.raises(InputError, match="no task piqua"):
        load_tasks(["piqua"], None)
