"""Other engines' kernels, with a stand-in in torch that reads its arguments as theirs do."""

import sys
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bringup.kernels import problems
from bringup.kernels.foreign import MODULES, Shard, sglang
from bringup.kernels.foreign.kernel import SPACE, sort_routes
from bringup.kernels.foreign.problems import KERNELS, expert_problems
from bringup.kernels.launch import TRITON, compile_only
from bringup.kernels.timer import GpuTimer

DEFAULT = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 1}


def multiply(A, B, C, A_scale, B_scale, config, top_k, grid, warmup, **given):
    """With two stages, it writes nothing."""
    if warmup or config["num_stages"] == 2:
        return
    a, b, size = A.float(), B.float(), config["BLOCK_SIZE_M"]
    if given["use_fp8_w8a8"]:
        n, k = given["block_shape"]
        a = a * A_scale.repeat_interleave(k, 1)
        b = b * B_scale.repeat_interleave(n, 1).repeat_interleave(k, 2)
    for block in range(int(given["num_tokens_post_padded"]) // size):
        routes, expert = torch.tensor([block]), given["expert_ids"][block]
        if given["sorted_token_ids"] is not None:
            routes = given["sorted_token_ids"][block * size :][:size]
            routes = routes[routes < len(A) * top_k]
        product = a[routes // top_k] @ b[expert].T * (expert >= 0)
        if given["mul_routed_weight"]:
            product *= given["topk_weights"].flatten()[routes, None]
        C.flatten(0, 1)[routes] = product.to(C.dtype)


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    kernel = SimpleNamespace(run=multiply)

    def invoke(**arguments):
        kernel.run(grid=None, warmup=False, **arguments)

    module = SimpleNamespace(
        fused_moe_kernel=kernel,
        invoke_fused_moe_kernel=invoke,
        invoke_fused_moe_triton_kernel=invoke,
        get_config_file_name=lambda *parts: str(parts),
        get_default_config=lambda *_: DEFAULT | {"SPLIT_K": 1, "num_warps": 4, "num_stages": 3},
    )
    for name in *MODULES.values(), sglang.CONFIG_MODULE:
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(problems, "DEVICE", "cpu")


def made(engine, format, slots, count):
    shard = Shard(format, slots, 16, top_k=2, hidden=256, width=128)
    found = expert_problems(engine, KERNELS[engine](shard), shard, torch.rand(3, 16) * 9)
    return list(islice(found, count))


@pytest.mark.parametrize("engine", KERNELS)
@pytest.mark.parametrize(("format", "slots"), [("bf16", 16), ("fp8", 16), ("fp8", 4)])
def test_both_gemms_match_the_reference_and_an_unwritten_output_does_not(engine, format, slots):
    for problem in made(engine, format, slots, 7)[::3]:
        timer = GpuTimer(problem, 0)
        assert problem.default.keys() == SPACE.keys()
        assert timer.is_right(problem.default)
        assert timer.is_right(problem.default | {"BLOCK_SIZE_M": 32})
        assert not timer.is_right(problem.default | {"num_stages": 2})


def test_compiling_their_kernel_does_not_run_it():
    (problem,) = made("vllm", "bf16", 16, 1)
    with compile_only():
        assert problem.check(problem.table(problem.default))[0].isnan().all()


def test_a_step_never_spans_two_fp8_scales():
    spaces = [made("sglang", format, 16, 1)[0].space for format in ("fp8", "bf16")]
    assert [max(space["BLOCK_SIZE_K"]) for space in spaces] == [128, 256]


def test_the_engine_names_its_own_file():
    shard, name = Shard("fp8", 4, 16, 2, 256, 128), "(4, 128, 'fp8_w8a8', [128, 128])"
    assert KERNELS["vllm"](shard).file() == name
    assert KERNELS["sglang"](shard).file() == f"configs/triton_{TRITON.replace('.', '_')}/{name}"


@given(st.lists(st.integers(-1, 5), min_size=1, max_size=40), st.integers(1, 8), st.booleans())
def test_each_route_is_once_in_a_block_of_its_own_slot(owners, size, keep_foreign):
    room = min(len(owners) * size, len(owners) + 7 * (size - 1))
    blocks = sort_routes(torch.tensor([owners], dtype=torch.int32), size, room, keep_foreign)
    places = {r: at for at, r in enumerate(blocks.routes.tolist()) if r < len(owners)}
    assert (blocks.routes < len(owners)).sum() == len(places)
    assert {route: blocks.slots[at // size] for route, at in places.items()} == {
        route: owner for route, owner in enumerate(owners) if keep_foreign or owner >= 0
    }
    assert {at // size for at in places.values()} == set(range(int(blocks.length) // size))
