import json
from itertools import product
from types import SimpleNamespace

import pytest

from bringup.errors import InputError
from bringup.pipeline.scoring.problems import SAMPLE
from bringup.pipeline.scoring.protocol import Scoring, fingerprint
from bringup.pipeline.stage import Context
from bringup.pipeline.stages.gate import Gate, Reference

PUBLISHED = [Reference("gsm8k_chat", "fp8", 94.52), Reference("gsm8k", "fp8", 77.25)]


@pytest.fixture(autouse=True)
def made_up_gsm8k(monkeypatch):
    for module in "scoring.protocol", "stages.gate":
        monkeypatch.setattr(f"bringup.pipeline.{module}.PUBLISHED", fingerprint("q"))


def setup(protocol="stock", experts="fp8", data="hub"):
    scoring = Scoring(data, protocol=protocol)
    return SimpleNamespace(random_weights=False, scoring=scoring, formats={"expert": experts})


def scored(folder, right, problems=200, protocol="gsm8k"):
    folder.mkdir()
    rows = [
        {"doc_id": n, "prompt_hash": f"h{n}", "question": "q", "answer": "1"}
        | {"completion": folder.name}
        | dict.fromkeys(("strict_match", "flexible_extract"), int(n in right))
        for n in range(problems)
    ]
    (folder / "samples.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (folder / "results.json").write_text(json.dumps({"results": {protocol: {}}}))
    (folder / "manifest.json").write_text(json.dumps({"precision": {"activations": "fp8"}}))
    return folder


def judge(gate, folder, protocol="stock"):
    gate.check(setup(protocol))
    context = Context(setup(protocol), folder.parent, {"gsm8k": folder}, None, None, None)
    return gate.conclusion(gate.run(context))


def test_a_reference_holds_only_for_its_protocol_and_format(tmp_path):
    gate, folder = Gate(references=PUBLISHED), scored(tmp_path / "run", range(156))
    assert judge(gate, folder).text.startswith("pass: 78.0 against a published 77.2")
    assert judge(gate, folder, "chat").fails_run
    assert gate.skip(setup(data="sample")) and gate.skip(setup(experts="nvfp4"))
    assert gate.skip(setup(data=str(SAMPLE))) and not gate.skip(setup())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (("gsm8k", "fp8"), "score=0.0"),
        (("gsm8k", "fp8", 0.945), "points out of 100"),
        (("gsm8k", "fp8", 945), "points out of 100"),
        (("stock", "fp8", 78), "protocol=stock"),
        (("gsm8k_5shot", "fp8", 78), "protocol=gsm8k_5shot"),
        (("gsm8k", "BF16", 78), "experts=BF16 is not one of"),
    ],
)
def test_a_reference_that_could_never_apply_or_fail_is_refused(fields, cause):
    with pytest.raises(InputError, match=cause):
        Reference(*fields)


def test_every_score_s_name_can_have_a_reference():
    for data, protocol, shots in product(("hub", "sample"), ("stock", "chat"), (0, 5, 15, 50)):
        name = Scoring(data, None, protocol, shots).score_name
        assert Reference(name, "nvfp4", 50).protocol == name


def test_a_baseline_whose_verdicts_are_text_is_refused(tmp_path):
    samples = scored(tmp_path / "before", range(100)) / "samples.jsonl"
    samples.write_text(samples.read_text().replace('_extract": 0', '_extract": "0"'))
    with pytest.raises(InputError, match="not a row that the gsm8k stage wrote"):
        Gate(str(samples.parent)).check(setup())


def test_a_baseline_is_paired_on_the_shared_problems_and_flips_are_listed(tmp_path):
    gate = Gate(str(scored(tmp_path / "before", range(100), problems=300)), references=PUBLISHED)
    text, fails_run = judge(gate, scored(tmp_path / "after", range(9, 101)))
    assert fails_run and text.startswith("fail: 9 answers lost and 1 gained (p = 0.011)")
    flips = [json.loads(line) for line in (tmp_path / "flipped.jsonl").read_text().splitlines()]
    assert [(row["doc_id"], row["flip"]) for row in flips[-2:]] == [(8, "lost"), (100, "gained")]
    assert (flips[0]["baseline"], flips[0]["completion"]) == ("before", "after")
    verdict = json.loads((tmp_path / "verdict.json").read_text())
    assert (verdict["verdict"], verdict["precision"]) == ("fail", {"activations": "fp8"})


def test_a_baseline_of_another_protocol_or_other_problems_is_refused(tmp_path):
    gate = Gate(str(before := scored(tmp_path / "before", range(100))))
    with pytest.raises(InputError, match="scored gsm8k, and this run gsm8k_chat"):
        gate.check(setup("chat"))
    with pytest.raises(InputError, match="other problems than"):
        gate.check(setup(data=str(SAMPLE)))
    samples = before / "samples.jsonl"
    samples.write_text(samples.read_text().replace('"h7"', '"other"'))
    with pytest.raises(InputError, match="only 199 prompts agree"):
        judge(gate, scored(tmp_path / "after", range(100)))
