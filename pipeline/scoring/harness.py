"""lm-eval's stock GSM8K task, on the problems that we hand it."""

from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
import yaml
from lm_eval.api.model import LM
from lm_eval.defaults import DEFAULT_OTHER_SEED
from lm_eval.evaluator import evaluate

from bringup.pipeline.scoring.problems import SHOTS, Problems

TASK = "gsm8k"
FILTERS = {"strict_match": "strict-match", "flexible_extract": "flexible-extract"}


def run_task(
    model: LM, problems: Problems, name: str, limit: int | None, shots: int = SHOTS
) -> dict[str, Any]:
    """Returns lm-eval's results, with the task under `name`.

    `simple_evaluate` would do the same, but spends seconds on importing torch and listing packages.
    """
    folder = Path(lm_eval.tasks.__file__).with_name(TASK)
    config = yaml.safe_load((folder / f"{TASK}.yaml").read_text())
    splits = {split: datasets.Dataset.from_list(rows) for split, rows in problems.items()}
    config |= {"task": name, "num_fewshot": shots, "custom_dataset": lambda **_: splits}
    # Indexing all the stock tasks would take 16 s.
    loaded = lm_eval.tasks.TaskManager(include_defaults=False).load([config])
    loaded["tasks"][name].set_fewshot_seed(DEFAULT_OTHER_SEED)
    return evaluate(model, loaded, limit=limit, log_samples=True)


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
