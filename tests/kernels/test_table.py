import json
from unittest.mock import patch

import pytest

from bringup.errors import InputError
from bringup.kernels import table
from bringup.kernels.formats import Fp8
from bringup.kernels.gpu_ops import gpu_ops
from bringup.kernels.linear import Rows
from bringup.kernels.table import Choice, Table
from tests.kernels.harness import HALF, normal

TABLE = Table({"op": {1: {"warps": 1}, 16: {"warps": 2}, 4096: {"warps": 4}}}, "a GPU", "3.6.0")
KEY, SETTINGS = "linear fp8 N=128 K=256", {"block_m": 32, "block_n": 32, "warps": 4, "stages": 6}


@pytest.mark.parametrize(("tokens", "warps"), [(1, 1), (9, 2), (16, 2), (3073, 4), (9000, 4)])
def test_a_count_takes_the_settings_of_the_next_one_up(tokens, warps):
    assert TABLE.settings("op", tokens) == {"warps": warps}
    assert TABLE.settings("another op", tokens) is None


def test_counts_that_were_not_tuned_keep_their_defaults():
    assert TABLE.settings("op", 8) is TABLE.settings("op", 17) is None


def saved(path, key=KEY, gpu="H200", triton="3.9.0", warps=4, **changes):
    Table({key: {4: SETTINGS | {"warps": warps}}}, gpu, triton).save(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return path


def test_a_saved_table_loads_whole(tmp_path):
    assert Table.load(saved(tmp_path / "t")) == Table({KEY: {4: SETTINGS}}, "H200", "3.9.0")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 3}, "its version is 3, not 1"),
        ({"source": None}, "source: Input should be a valid string"),
        ({"entries": []}, "entries: Input should be"),
        ({"entries": {"softmax": {}}}, "'softmax' is none of the ops"),
        ({"entries": {KEY: {"5": SETTINGS}}}, "has 5 tokens"),
        ({"entries": {KEY: {"4": {"warps": 4}}}}, "must set block_m, block_n, warps, stages"),
        ({"entries": {KEY: {"4": SETTINGS | {"split": 2}}}}, "must set block_m"),
        ({"entries": {KEY: {"4": SETTINGS | {"block_n": 256}}}}, "has block_n=256, not"),
        ({"entries": {KEY: {"4": SETTINGS | {"warps": 4.0}}}}, "warps: Input should be"),
        ({"source": "0" * 12}, "another version of the kernels"),
        ({"gpu": "B200"}, "was tuned on B200, and this GPU is H200"),
    ],
)
def test_a_table_with_bad_contents_is_refused(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        Choice(str(saved(tmp_path / "t", **changes)), "H200", "3.9.0")


@pytest.mark.parametrize("content", [b'{"entries": {"op": ', b"", b"{}", b"[]", b"\xff\xfe"])
def test_a_damaged_table_is_refused(tmp_path, content):
    (tmp_path / "t").write_bytes(content)
    with pytest.raises(InputError, match="t is not a launch table"):
        Table.load(tmp_path / "t")


def test_another_tritons_table_is_used_with_a_notice(tmp_path):
    choice = Choice(str(path := saved(tmp_path / "t", triton="3.6.0")), "H200", "3.9.0")
    assert choice.report() == "defaults"  # no op has asked for these settings
    assert choice.table.settings(KEY, 3) == SETTINGS
    assert choice.report().startswith(f"{path} (tuned with Triton 3.6.0,")


def test_shipped_tables_are_chosen_by_gpu_source_and_shape(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "SHIPPED", tmp_path)
    saved(tmp_path / "a.json", warps=8, gpu="B200")
    saved(tmp_path / "b.json", source="0" * 12, entries={KEY: {"4": {"a setting of old": 1}}})
    saved(tmp_path / "c.json", warps=8, triton="3.6.0")
    saved(tmp_path / "d.json", key="linear fp8 N=128 K=512")
    right = saved(tmp_path / "e.json")
    choice = Choice("shipped", "H200", "3.9.0")
    assert choice.table.settings(KEY, 4) == SETTINGS and choice.report() == str(right)
    assert not Choice("shipped", "A100", "3.9.0").table.entries
    assert not Choice("defaults", "H200", "3.9.0").table.entries


def test_the_source_hash_covers_every_kernel_that_reads_a_table():
    root = table.SHIPPED.parent
    found = [set(root.glob(pattern)) for pattern in table._SOURCES]
    readers = {file for file in root.rglob("*.py") if "table.settings(" in file.read_text()}
    assert all(found) and readers and readers <= set.union(*found)


def test_ops_launch_with_the_tables_settings():
    tuned = {"block_m": 32, "block_n": 32, "warps": 8, "stages": 6}
    ops = gpu_ops(Table({"linear fp8 N=128 K=256": {4: tuned}}))
    weight = ops.pack([Fp8.quantize(normal(128, 256))], HALF)
    with patch("bringup.kernels.linear.gpu.launch") as launch:
        ops.linear(Rows(normal(3, 256, dtype=HALF)), weight)
    used = launch.call_args.kwargs
    assert [used[name] for name in ("BLOCK_M", "BLOCK_N", "num_warps", "num_stages")] == [
        32,
        32,
        8,
        6,
    ]
