import re
import shutil
import socket
import subprocess
import sys

import pytest

from bringup.errors import InputError
from bringup.pipeline.scoring.problems import SAMPLE, read_folder
from bringup.runtime.processes import python_command


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "data")


def test_the_samples_arithmetic_is_right():
    problems = read_folder(SAMPLE)
    assert len(problems["test"]) == 16
    for problem in problems["train"] + problems["test"]:
        steps = re.findall(r"<<([-+*/\d]+)=(\d+)>>", problem["answer"])
        assert all(eval(expression) == int(value) for expression, value in steps)
        assert problem["answer"].endswith(f"\n#### {steps[-1][1]}")


def test_a_file_saved_on_windows_reads_the_same(folder):
    text = (folder / "test.jsonl").read_text().replace('"question"', '"Question"')
    (folder / "test.jsonl").write_bytes(text.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert read_folder(folder) == read_folder(SAMPLE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n{", "line 2: expected one JSON object"),
        ("[1]", "line 1: expected one JSON object"),
        ('{"question": "Why?", "answer": 4}', "expected text"),
        ('{"question": "Why?", "answer": "4"}', "####"),
        ('{"question": "Why?", "answer": "#### 4 eggs"}', "number, not '#### 4 eggs'"),
        ('{"question": "Why?", "answer": "#### -$1,000.5"}', "has 1 problems, and needs 5"),
    ],
)
def test_a_bad_file_is_named(folder, text, cause):
    (folder / "train.jsonl").write_text(text)
    with pytest.raises(InputError, match=rf"train\.jsonl.*{cause}"):
        read_folder(folder)


def test_an_unreachable_hub_says_what_to_try(tmp_path):
    script = "from bringup.pipeline.scoring.problems import read_hub; read_hub()"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_OFFLINE": "1"}
        environment = python_command("")[1] | hub | {"HF_HOME": str(tmp_path)}
        result = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True
        )
    assert re.search(rb"InputError: cannot get openai/gsm8k.*gsm8k.data=sample", result.stderr)
