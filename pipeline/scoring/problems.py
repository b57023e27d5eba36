"""Problems in GSM8K's format: from the hub, from a folder, or the embedded sample."""

import json
import re
from pathlib import Path

from bringup.errors import InputError
from bringup.pipeline.prompts import read_lines

Problems = dict[str, list[dict[str, str]]]  # by split

HUB_ID = "openai/gsm8k"
SAMPLE = Path(__file__).with_name("sample")  # model-written, and no part of GSM8K
SHOTS = 5  # the stock task's, from the train split
SPLITS = {"train": SHOTS, "test": 1}  # the fewest problems in each
FIELDS = ("question", "answer")


def read_folder(folder: Path) -> Problems:
    return {split: read_split(folder, split) for split in SPLITS}


def read_split(folder: Path, split: str) -> list[dict[str, str]]:
    if not folder.is_dir():
        raise InputError(
            f"gsm8k.data takes hub, sample, or a folder with train.jsonl and test.jsonl; "
            f"{folder} is no folder"
        )
    file = folder / f"{split}.jsonl"
    problems = [_parse(line, where) for where, line in read_lines(file)]
    if len(problems) < SPLITS[split]:
        raise InputError(f"{file} has {len(problems)} problems, and needs {SPLITS[split]}")
    return problems


def _parse(line: str, where: str) -> dict[str, str]:
    try:
        row = {key.lower(): value for key, value in json.loads(line).items()}
    except (ValueError, AttributeError):
        raise InputError(f"{where}: expected one JSON object a line") from None
    if not all(isinstance(row.get(name), str) and row[name].strip() for name in FIELDS):
        raise InputError(f'{where}: expected text in "question" and in "answer"')
    # lm-eval compares all that follows the mark, so a unit or a space would fail a right answer.
    answer = row["answer"].rstrip()
    if not re.search(r"#### [-$]*[0-9.,]+$", answer):
        raise InputError(
            f'{where}: the answer must end with "#### " and the number, not {answer[-20:]!r}'
        )
    return {"question": row["question"], "answer": answer}


def read_hub() -> Problems:
    import datasets

    datasets.disable_progress_bars()
    try:
        splits = datasets.load_dataset(HUB_ID, "main")
    except Exception as error:  # the hub's client, its HTTP library and datasets share no base
        raise InputError(
            f"cannot get {HUB_ID} from the Hugging Face hub ({type(error).__name__}). Try "
            "gsm8k.data=FOLDER, with train.jsonl and test.jsonl from "
            "github.com/openai/grade-school-math, or gsm8k.data=sample for a quick check"
        ) from None
    return {split: splits[split].to_list() for split in SPLITS}
