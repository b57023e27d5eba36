"""lm-eval's tasks: its stock GSM8K on the problems that we hand it, and any other by name."""

import json
import random
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
import numpy as np
import yaml
from lm_eval.api.model import LM
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.utils import handle_non_serializable

from bringup.errors import InputError
from bringup.pipeline.scoring.problems import SHOTS, Problems
from bringup.pipeline.scoring.protocol import MAX_TOKENS

TASK = "gsm8k"
FILTERS = {"strict_match": "strict-match", "flexible_extract": "flexible-extract"}
Loaded = dict[str, Any]  # lm-eval's tasks and their groups


def load_gsm8k(
    problems: Problems, name: str = TASK, shots: int = SHOTS, chat: bool = False
) -> Loaded:
    folder = Path(lm_eval.tasks.__file__).with_name(TASK)
    config = yaml.safe_load((folder / f"{TASK}.yaml").read_text())
    splits = {split: datasets.Dataset.from_list(rows) for split, rows in problems.items()}
    config |= {"task": name, "num_fewshot": shots, "custom_dataset": lambda **_: splits}
    if chat:
        config["generation_kwargs"]["max_gen_toks"] = MAX_TOKENS["chat"]
    # Indexing all the stock tasks would take 16 s.
    return lm_eval.tasks.TaskManager(include_defaults=False).load([config])


def load_tasks(names: list[str], shots: int | None) -> Loaded:
    """Downloads their data sets."""
    manager = lm_eval.tasks.TaskManager()
    if unknown := [name for name in names if name not in manager.all_tasks]:
        raise InputError(f"lm-eval has no task {unknown[0]}; `lm_eval ls tasks` lists them")
    random.seed(DEFAULT_RANDOM_SEED)  # as lm-eval does: some tasks shuffle their choices
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        loaded = manager.load(names)
    except Exception as error:  # the hub's client, its HTTP library and datasets share no base
        raise InputError(f"cannot load {', '.join(names)}: {str(error)[:300]}") from None
    for name, task in loaded["tasks"].items():
        if task.OUTPUT_TYPE == "loglikelihood_rolling" or getattr(task, "UNSAFE_CODE", False):
            raise InputError(f"{name} is not supported: it measures perplexity, or runs code")
        if shots is not None and task.get_config("num_fewshot") != 0:  # as lm-eval does
            task.set_config("num_fewshot", shots)
        elif task.get_config("num_fewshot") is None:
            task.set_config("num_fewshot", 0)
    return loaded


def score(model: LM, loaded: Loaded, limit: int | None) -> dict[str, Any]:
    """As `simple_evaluate`, which spends seconds on importing torch and listing packages."""
    for task in loaded["tasks"].values():
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    chat = getattr(model, "chat", False)
    return evaluate(model, loaded, limit, apply_chat_template=chat, fewshot_as_multiturn=chat)


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, default=handle_non_serializable)


def merge_samples(samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """lm-eval logs each problem once for each filter. This gives one row, with both verdicts."""
    rows: dict[int, dict[str, Any]] = {}
    names = {theirs: ours for ours, theirs in FILTERS.items()}
    for sample in samples:
        row = rows.setdefault(sample["doc_id"], {})
        row |= {
            "doc_id": sample["doc_id"],
            "prompt_hash": sample["prompt_hash"],
            "question": sample["doc"]["question"],
            "answer": sample["target"].rpartition("#### ")[2],
            "completion": sample["resps"][0][0],
            names[sample["filter"]]: int(sample["exact_match"]),
        }
    return list(rows.values())
