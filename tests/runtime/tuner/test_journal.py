import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from bringup.kernels.search import Case, Outcome
from bringup.runtime.tuner.journal import Journal

CASES = [Case("op", tokens, {"a": (1, 2)}, {"a": 1}) for tokens in (1, 2, 16, 24, 32)]


def filled(path):
    journal = Journal(path, "H200", "3.9.0")
    for case in CASES:
        journal.skip(case, {"a": -case.tokens}, "hang", "line one\nand twö")
        journal.add_outcome(case, Outcome({"a": case.tokens}, None, 1.5), refined=False)
    return journal


@given(st.floats(0, 1), st.sampled_from([b"", b"\0\0\xff\n", b'{"key": 1}\n']))
def test_a_journal_cut_anywhere_keeps_its_whole_lines_and_takes_more(share, rubbish):
    with tempfile.TemporaryDirectory() as folder:
        whole = filled(path := Path(folder, "journal"))
        kept = path.read_bytes()[: int(share * path.stat().st_size)]
        path.write_bytes(kept + rubbish)
        Journal(path, "H200", "3.9.0").skip(CASES[0], {"a": 9}, "fault", "new")
        again = Journal(path, "H200", "3.9.0")
    lines = max(kept.count(b"\n") - 1, 0)
    assert list(again.found.values()) == list(whole.found.values())[: lines // 2]
    assert again.skipped[:-1] == whole.skipped[: (lines + 1) // 2]
    assert again.skipped[-1].cause == "new"


def test_times_from_another_gpu_or_triton_are_dropped(tmp_path):
    for machine in ("H100", "3.9.0"), ("H200", "3.6.0"):
        assert filled(tmp_path / "journal").found
        assert not Journal(tmp_path / "journal", *machine).found


def test_hints_come_from_the_same_op_and_the_nearest_counts_by_ratio(tmp_path):
    journal = filled(tmp_path / "journal")
    assert journal.hints(CASES[0]._replace(tokens=8), 2) == [{"a": 16}, {"a": 24}]
    assert journal.hints(CASES[0]._replace(key="another"), 2) == []
