import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bringup.errors import InputError
from bringup.pipeline.prompts import read_prompts


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    prompts=st.lists(st.text().filter(str.strip), min_size=1, max_size=4),
    newline=st.sampled_from(["\n", "\r\n", "\n \n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    field=st.sampled_from(["prompt", "Prompt", "text"]),
)
def test_jsonl_however_it_was_saved(tmp_path_factory, prompts, newline, encoding, field):
    file = tmp_path_factory.getbasetemp() / "prompts.JSONL"
    rows = (json.dumps({"id": 1, field: prompt}, ensure_ascii=False) for prompt in prompts)
    file.write_bytes(newline.join(rows).encode(encoding))
    assert read_prompts(file) == prompts


def test_text_has_a_prompt_a_line(tmp_path):
    (file := tmp_path / "prompts.txt").write_bytes(b'\xef\xbb\xbfone\r\n\r\n{"two": 2}')
    assert read_prompts(file) == ["one", '{"two": 2}']


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "no prompts"),
        (b'"fine"\n\n{"prompt": 3}', "line 3"),
        (b'{"prompt": "cut', "line 1"),
        ('"wide"'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_files_name_their_cause(tmp_path, content, cause):
    (file := tmp_path / "prompts.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_prompts(file)
