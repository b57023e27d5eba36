"""What is tuned and how it is timed. Without a GPU, the ops run in Triton's interpreter."""

from dataclasses import replace
from itertools import islice

import pytest
import torch

from bringup.kernels import problems, timer
from bringup.kernels.footprint import Tile
from bringup.kernels.formats import FORMATS
from bringup.kernels.search import Unusable
from bringup.kernels.table import Table
from bringup.kernels.timer import GpuTimer, Problem
from tests.kernels.harness import DEVICE, HALF, normal

HOPPER = 227 * 1024


@pytest.fixture(autouse=True)
def on_this_device(monkeypatch):
    monkeypatch.setattr(problems, "DEVICE", DEVICE.type)
    monkeypatch.setattr(problems, "DTYPE", HALF)


def mlp(format):
    return [FORMATS[format].quantize(normal(128, 128, std=0.1)) for _ in range(3)]


def test_every_default_fits_and_makes_a_table_that_loads(monkeypatch, tmp_path):
    monkeypatch.setattr(problems, "activations", lambda *sizes: None)
    made = [problems.delta_net_problems(problems.random_delta_weights(1, 2, 16, 4))]
    for format in "bf16", "fp8", "nvfp4":
        made += [problems.expert_problems([mlp(format)] * 4, torch.ones(2, 4), 2)]
        made += [problems.mlp_problems(mlp(format))]
    made += [problems.linear_problems(mlp(format) * 11) for format in ("fp8", "nvfp4")]
    table = Table()
    for each in (problem for op in made for problem in op):
        table.entries.setdefault(each.key, {})[each.tokens] = each.default
        assert all(tile.fits(HOPPER) for tile in each.tiles(each.default))
    table.save(tmp_path / "table")
    assert Table.load(tmp_path / "table") == table and len(table.entries) == 9


def test_one_ranks_experts_are_checked_on_routes_that_reach_it():
    made = problems.expert_problems([mlp("bf16")] * 2, torch.ones(3, 16), top_k=2, ranks=8)
    (problem,) = islice(made, 1, 2)
    assert problem.check(problem.table(problem.default))[1].norm() > 0
    assert GpuTimer(problem, HOPPER).is_right(problem.default | {"down_block_n": 64})


@pytest.mark.parametrize(("room", "distinct"), [(0.5, 1), (3, 3), (100, 32)])
def test_the_copies_of_large_experts_keep_to_a_limit(room, distinct, monkeypatch):
    monkeypatch.setattr(problems, "MOST_BYTES", room * 3 * 128 * 128)
    calls = next(problems.mlp_problems(mlp("fp8"))).calls
    assert len(calls) == 32
    assert len({call.args[1].down[0].values.data_ptr() for call in calls}) == distinct


def test_delta_net_is_checked_against_its_reference():
    problem = next(problems.delta_net_problems(problems.random_delta_weights(1, 2, 16, 4)))
    assert GpuTimer(problem, HOPPER).is_right({"keys_per_warp": 4, "warps": 2})


def test_tiles_are_pruned_by_registers_and_by_shared_memory():
    problem = next(problems.mlp_problems(mlp("fp8")))
    wide = problem.default | {"up_block_n": 128}

    def fits(**changes):
        return all(tile.fits(HOPPER) for tile in problem.tiles(wide | changes))

    assert fits(block_m=128, up_warps=8, up_stages=4)
    assert not fits(block_m=128, up_warps=4, up_stages=2)  # 256 sums for each thread
    assert not fits(block_m=128, up_warps=8, up_stages=6)  # five steps of 48 KiB in flight


def made_up(call):
    def tiles(settings):
        return [Tile(16, 16, 4, 2, settings["bytes"])]

    return Problem("op", 1, {}, {"bytes": 900}, [call], call, tiles)


def test_only_the_default_and_what_fits_are_compiled():
    compiled = []
    problem = made_up(lambda table: compiled.append(table.settings("op", 1)))
    kept = GpuTimer(problem, 100).prepare([{"bytes": size} for size in (100, 101, 900)])
    assert kept == compiled == [{"bytes": 100}, {"bytes": 900}]


def test_a_compilers_error_is_told_from_a_fault(monkeypatch):
    def fail(*_):
        raise RuntimeError("it failed")

    clock = GpuTimer(made_up(fail), 100)
    assert clock.prepare([{"bytes": 1}]) == [{"bytes": 1}]
    monkeypatch.setattr(timer.torch.cuda, "synchronize", lambda: None)
    with pytest.raises(Unusable, match="RuntimeError: it failed"):
        clock.time({"bytes": 1}, 1)
    monkeypatch.setattr(timer.torch.cuda, "synchronize", fail)
    with pytest.raises(RuntimeError):
        clock.time({"bytes": 1}, 1)


@pytest.mark.parametrize(("value", "right"), [(1.02, True), (1.04, False), (torch.nan, False)])
def test_an_output_must_be_within_three_percent(value, right):
    problem = replace(made_up(None), check=lambda _: (torch.full((4,), value), torch.ones(4)))
    assert GpuTimer(problem, 100).is_right({}) is right
