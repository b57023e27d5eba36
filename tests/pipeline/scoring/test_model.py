"""Our scoring against lm-eval's own entry point and its `hf` backend."""

from pathlib import Path

import datasets
import lm_eval
import lm_eval.tasks
from lm_eval.models.huggingface import HFLM
from transformers import AutoTokenizer

from bringup.pipeline.scoring.harness import merge_samples, run_task
from bringup.pipeline.scoring.model import EngineModel
from bringup.pipeline.scoring.problems import SAMPLE, read_folder
from bringup.runtime.config import EngineConfig, ModelSource
from bringup.runtime.engine import Engine
from bringup.runtime.models import describe
from tests.tiny import save_tiny

MAX_LENGTH = 300  # cuts every prompt


def test_prompts_and_completions_equal_the_hf_backends(tmp_path, monkeypatch):
    model, problems = save_tiny("granite", tmp_path), read_folder(SAMPLE)
    splits = {split: datasets.Dataset.from_list(rows) for split, rows in problems.items()}
    monkeypatch.setattr(datasets, "load_dataset", lambda **_: splits)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    stock = Path(lm_eval.tasks.__file__).with_name("gsm8k")
    theirs = lm_eval.simple_evaluate(
        HFLM(model, tokenizer=AutoTokenizer.from_pretrained(tmp_path), max_length=MAX_LENGTH),
        tasks=["gsm8k"],
        task_manager=lm_eval.tasks.TaskManager(include_path=stock, include_defaults=False),
        limit=2,
    )

    source = ModelSource(describe(model.config.to_dict()), tmp_path)
    config = EngineConfig(source, dtype="float32", max_length=MAX_LENGTH, cache_tokens=4096)
    with Engine(config) as engine:
        ours = run_task(EngineModel(engine, lambda *_: None), problems, "gsm8k", 2)
    rows = merge_samples(ours["samples"]["gsm8k"])
    assert all(row["completion"] for row in rows)
    assert rows == merge_samples(theirs["samples"]["gsm8k"])
