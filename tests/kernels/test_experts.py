import pytest
import torch

from bringup.kernels.experts import Clamp, gpu
from bringup.kernels.experts.grouping import group
from bringup.kernels.formats import FORMATS
from bringup.kernels.linear import Rows
from bringup.kernels.ops import REFERENCE
from bringup.kernels.route import Routes
from bringup.kernels.table import TOKEN_COUNTS, Table
from tests.kernels.harness import (
    DEVICE,
    FP8_TOLERANCE,
    GPU,
    HALF,
    TRITON,
    assert_rows_close,
    normal,
    on_gpu,
)
from tests.kernels.test_linear import uneven

TOLERANCES = {"bf16": 0.015, "fp8": 2 * FP8_TOLERANCE, "nvfp4": 0.015, "mxfp4": 0.015}


@pytest.mark.parametrize("name", ["bf16", "fp8", on_gpu("nvfp4"), on_gpu("mxfp4")])
@pytest.mark.parametrize(
    ("slots", "top_k", "hidden", "width", "row_counts"),
    [
        (5, 3, 256, 128, (1, 40)),
        (1, 1, 128, 256, (70,)),
        (3, 2, 160, 96, (1, 20)),
        on_gpu(32, 4, 2880, 2880, (1, 128, 1500)),
        on_gpu(256, 8, 2048, 512, (1, 5, 128, 700, 4099)),
        on_gpu(1, 1, 2048, 512, (1, 5, 128, 4099)),
        on_gpu(36, 10, 4096, 1024, (1, 128, 1500)),
    ],
)
def test_triton_matches_the_reference(name, slots, top_k, hidden, width, row_counts):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    mlps = [[FORMATS[name].quantize(uneven(*shape)) for shape in shapes] for _ in range(slots)]
    packed = {ops: ops.pack_experts(mlps, HALF) for ops in (TRITON, REFERENCE)}
    if hidden % 128:  # as gpt-oss
        biases = tuple(normal(slots, size, dtype=HALF) for size in (2 * width, hidden))
        extras = {"biases": biases, "clamp": Clamp(1.7, 2.0)}
        packed = {ops: held._replace(**extras) for ops, held in packed.items()}
    for rows in row_counts:
        # Some slots are far busier than others, and the two at the ends are another rank's.
        scores = normal(rows, slots + 2, dtype=torch.float32) + normal(slots + 2, std=0.7)
        chosen = scores.topk(top_k).indices.int() - 1
        own = (chosen >= 0) & (chosen < slots)
        x = Rows(normal(rows, hidden, dtype=HALF))
        routes = Routes(chosen.where(own, -1), torch.rand(rows, top_k, device=DEVICE) * own)
        actual, expected = (ops.experts(x, routes, held).total() for ops, held in packed.items())
        assert_rows_close(actual, expected, TOLERANCES[name])
        if GPU:  # whose programs run in any order
            assert torch.equal(actual, TRITON.experts(x, routes, packed[TRITON]).total())
        if slots == 1:
            actual, expected = (ops.mlp(x, held) for ops, held in packed.items())
            assert_rows_close(actual, expected, TOLERANCES[name])


@pytest.mark.parametrize("name", ["bf16", "fp8", on_gpu("nvfp4")])
@pytest.mark.parametrize(("block_m", "up_block_n"), [(64, 64), (128, 128)])
def test_large_tiles_and_their_tails_match_the_reference(name, block_m, up_block_n):
    """The first slot's last block fills a tail, and the second's block is one row too long."""
    shapes = (128, 384), (128, 384), (384, 128)  # a depth that is not split
    mlps = [[FORMATS[name].quantize(uneven(*shape)) for shape in shapes] for _ in range(2)]
    slots = [[0]] * (block_m + block_m // 4) + [[1]] * (block_m // 4 + 1)
    slots = torch.tensor(slots, dtype=torch.int32, device=DEVICE)
    x, routes = Rows(normal(len(slots), 384, dtype=HALF)), Routes(slots, slots + 1.0)
    held, tile = TRITON.pack_experts(mlps, HALF), {"block_m": block_m, "up_block_n": up_block_n}
    settings = gpu.default_settings(10**6, held) | tile | {"up_warps": 8}
    table = Table({gpu.table_key(held): dict.fromkeys(TOKEN_COUNTS, settings)})
    expected = REFERENCE.experts(x, routes, REFERENCE.pack_experts(mlps, HALF)).total()
    assert_rows_close(gpu.experts(x, routes, held, table).total(), expected, TOLERANCES[name])
    assert table.used


def test_a_step_past_the_tuned_counts_takes_the_defaults(monkeypatch):
    held = TRITON.pack_experts([[FORMATS["bf16"].quantize(uneven(128, 128))] * 3], HALF)
    small = gpu.default_settings(1, held)
    table = Table({gpu.table_key(held): {4096: small}})
    monkeypatch.setattr(gpu, "_results", lambda x, blocks, top_k, weights, use: use)
    for rows, wanted in (4096, small), (4097, gpu.default_settings(4097, held)):
        slots = torch.zeros(rows, 1, dtype=torch.int32, device=DEVICE)
        assert gpu.experts(None, Routes(slots, slots + 1.0), held, table).values == wanted
    assert wanted != small


@pytest.mark.parametrize("rows", [9, 129, 1024, 1025, on_gpu(32768)])
@pytest.mark.parametrize(("count", "top_k", "block_m"), [(5, 3, 8), (12, 10, 64)])
def test_each_route_joins_one_block_of_its_own_slot(rows, count, top_k, block_m):
    scores = normal(rows, count + 1, dtype=torch.float32) + normal(count + 1, std=2)
    slots = scores.topk(top_k).indices.int() - 1
    blocks = group(slots, count, block_m)
    members = blocks.members.flatten().tolist()
    joined = [
        (route, slot)
        for slot, first, length, _ in blocks.table.tolist()
        if slot >= 0
        for route in members[first : first + min(length, block_m)]
    ]
    assert sorted(joined) == [each for each in enumerate(slots.flatten().tolist()) if each[1] >= 0]


@pytest.mark.parametrize("name", FORMATS)
def test_experts_that_are_put_in_equal_those_packed_at_the_start(name):
    shapes = (128, 256), (128, 256), (256, 128)
    a, b, c, d, e = (
        [FORMATS[name].quantize(uneven(*shape) * 3**n) for shape in shapes] for n in range(5)
    )
    held = TRITON.pack_experts([a, b, c], HALF)
    TRITON.put_experts(held, [2, 0], TRITON.pack_experts([d, e], HALF))
    wanted = TRITON.pack_experts([e, b, d], HALF)
    for (actual,), (expected,) in zip(held.matrices, wanted.matrices, strict=True):
        tensors = (actual.values, *actual.scales), (expected.values, *expected.scales)
        assert all(torch.equal(x.float(), y.float()) for x, y in zip(*tensors, strict=True))
