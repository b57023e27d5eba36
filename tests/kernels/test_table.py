from unittest.mock import patch

import pytest

from bringup.errors import InputError
from bringup.kernels.formats import Fp8
from bringup.kernels.gpu_ops import gpu_ops
from bringup.kernels.linear import Rows
from bringup.kernels.table import Table
from tests.kernels.harness import HALF, normal

TABLE = Table({"op": {1: {"warps": 1}, 16: {"warps": 2}, 4096: {"warps": 4}}}, "a GPU", "3.6.0")


@pytest.mark.parametrize(("tokens", "warps"), [(1, 1), (9, 2), (16, 2), (3073, 4), (9000, 4)])
def test_a_count_takes_the_settings_of_the_next_one_up(tokens, warps):
    assert TABLE.settings("op", tokens) == {"warps": warps}
    assert TABLE.settings("another op", tokens) is None


def test_counts_that_were_not_tuned_keep_their_defaults():
    assert TABLE.settings("op", 8) is TABLE.settings("op", 17) is None


def test_a_saved_table_loads_whole(tmp_path):
    TABLE.save(tmp_path / "table.json")
    assert Table.load(tmp_path / "table.json") == TABLE


@pytest.mark.parametrize(
    ("text", "cause"), [('{"entries": {"op": ', "not a launch table"), ('{"version": 2}', "newer")]
)
def test_a_damaged_or_newer_table_is_refused(tmp_path, text, cause):
    (tmp_path / "table.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        Table.load(tmp_path / "table.json")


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
