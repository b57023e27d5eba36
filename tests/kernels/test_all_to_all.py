import itertools

import pytest
import torch
import triton.language as tl

from benchmarks.virtual_ranks import loopback, virtual_ranks
from bringup.kernels.all_to_all import Link, Sizes, gpu
from bringup.kernels.all_to_all.gpu import combine, dispatch
from bringup.kernels.linear import Rows
from bringup.kernels.route import Routes
from bringup.kernels.terms import Terms
from tests.kernels.harness import DEVICE, DTYPE, GPU, assert_rows_close, normal, on_gpu


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The interpreter has none, so each look at this one takes a tenth of a second."""
    if not GPU:
        ticks = itertools.count(step=10**8)
        monkeypatch.setattr(gpu, "globaltimer", lambda: tl.full((), next(ticks), tl.int64))


def random_routes(rows, slots, top_k):
    chosen = torch.rand(rows, slots, device=DEVICE).topk(top_k).indices.int()
    return Routes(chosen, torch.rand(rows, top_k, device=DEVICE) + 0.1)


@pytest.mark.parametrize(
    ("counts", "slots", "top_k", "hidden", "reached"),
    [
        ([5, 0, 6, 1], 4, 10, 48, 4),
        ([0, 0, 0], 2, 3, 32, 3),
        ([3, 2, 1], 4, 3, 32, 2),  # the last rank gets nothing
        ([1, *[0] * 16], 1, 10, 16, 17),
        on_gpu([2, *[1] * 64], 2, 10, 128, 65),
        on_gpu([2, *[1] * 128], 2, 10, 128, 129),
        on_gpu([700, 0, 1000, 1], 144, 10, 4096, 4),
        on_gpu([300] * 8, 16, 4, 2880, 8),
    ],
)
def test_each_route_is_served_once_by_its_own_slot(counts, slots, top_k, hidden, reached):
    """Slot s multiplies by s + 1."""
    widest = max(*counts, 1)
    links = virtual_ranks(Sizes(widest + 2, len(counts), slots, top_k, hidden, DTYPE), DEVICE)
    for _ in range(2):  # the second time, the mailboxes hold old rows
        xs = [normal(count, hidden) for count in counts]
        routes = [random_routes(count, reached * slots, top_k) for count in counts]
        arrivals = [*map(dispatch, map(Rows, xs), routes, [widest] * len(xs), links)]
        returned = []
        for rank, (x, local) in enumerate(arrivals):
            gains = torch.where(local.slots >= 0, local.slots + rank * slots + 1, torch.nan)
            results = Terms((x.values[:, None] * gains[:, :, None]).to(DTYPE), local.weights)
            returned.append(combine(results, counts[rank], links[rank]))
        for x, own, terms, link in zip(xs, routes, returned, links, strict=True):
            link.check()
            expected = x.float() * ((own.slots + 1) * own.weights).sum(1, keepdim=True)
            assert len(terms.values) == len(x)
            if len(x):
                assert_rows_close(terms.total(), expected)


def test_fp8_rows_travel_as_they_are_and_only_to_the_ranks_that_need_them():
    links = virtual_ranks(Sizes(2, 3, 2, 2, 256, DTYPE), DEVICE)
    codes, scales = normal(2, 256).to(torch.float8_e4m3fn), normal(2, 2, dtype=torch.float32)
    slots = torch.tensor([[4, 5], [-1, -1]], dtype=torch.int32, device=DEVICE)
    routes, nothing = Routes(slots, (slots >= 0).float()), random_routes(0, 6, 2)
    dispatch(Rows(normal(2, 256), (codes, scales)), routes, 2, links[1])
    arrived, local = dispatch(Rows(normal(0, 256), (codes[:0], scales[:0])), nothing, 2, links[2])
    assert torch.equal(arrived.fp8[0][2].float(), codes[0].float())
    assert torch.equal(arrived.fp8[1][2], scales[0])
    assert local.slots[2:4].tolist() == [[0, 1], [-1, -1]]
    written = [link.mailbox.codes.float().any(2).sum().item() for link in links]
    assert written == [0, 0, 1] and not arrived.values.any()


def test_a_meeting_gives_up_and_names_the_rank_that_is_missing():
    sizes = Sizes(1, 3, 1, 1, 16, DTYPE)
    own, other = (loopback(sizes, DEVICE).mailbox for _ in range(2))
    link = Link.between(sizes, own, [(own, 0), (own, 1), (other, 0)], seconds=0.3)
    _, routes = dispatch(Rows(normal(1, 16)), random_routes(1, 3, 1), 1, link)
    combine(Terms(normal(3, 1, 16), routes.weights), 1, link)
    assert link.clock.tolist() == [2, 0]
    with pytest.raises(TimeoutError, match=r"^rank 2 did not come to the dispatch$"):
        link.check()
