"""Times dispatch and combine, with their meetings, from CUDA graphs.

    torchrun --nproc-per-node 4 -m benchmarks.all_to_all    # a rank on each GPU
    python -m benchmarks.all_to_all --virtual-ranks 4       # one GPU: no link is measured

Combine runs from the experts' results for each route to each token's weighted sum. Rates count
the bytes read and the bytes written. The peer is torch's permute, and its weighted sum back.
"""

import argparse
import itertools
import os
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.virtual_ranks import virtual_ranks
from bringup.kernels import problems
from bringup.kernels.all_to_all import Link, Sizes
from bringup.kernels.all_to_all.gpu import combine, dispatch
from bringup.kernels.linear import Rows
from bringup.kernels.norm import Norm
from bringup.kernels.norm.gpu import add_norm
from bringup.kernels.route import Routes
from bringup.kernels.terms import Terms
from bringup.kernels.timing import microseconds
from bringup.runtime.eplb.loads import read_halves
from bringup.runtime.parallel.one_sided import connect

REPEATS = 4  # in one graph


def routes_of(rank: int, tokens: int, sizes: Sizes, load: Tensor | None) -> Routes:
    if load is not None:
        return problems.draw_routes(load, tokens, sizes.top_k)
    turn = torch.arange(tokens * sizes.top_k).view(tokens, -1) + rank  # the perfect router
    slots = turn % sizes.ranks * sizes.slots + turn // sizes.ranks % sizes.slots
    return Routes(slots.int(), torch.full(slots.shape, 1 / sizes.top_k))


def inputs_of(tokens: int, hidden: int, fp8: bool) -> Rows:
    values = torch.randn(tokens, hidden, dtype=torch.bfloat16)
    scales = torch.rand(tokens, -(-hidden // 128))
    return Rows(values, (values.to(torch.float8_e4m3fn), scales) if fp8 else None)


def measure(links: dict[int, Link], tokens: int, fp8: bool, load: Tensor | None) -> list[float]:
    """For one rank: dispatch's us and bytes, combine's, and torch's us for both."""
    sizes = next(iter(links.values())).sizes
    xs = {rank: inputs_of(tokens, sizes.hidden, fp8) for rank in links}
    routes = {rank: routes_of(rank, tokens, sizes, load) for rank in links}
    sends = [partial(dispatch, xs[r], routes[r], tokens, link) for r, link in links.items()]
    arrivals = [send()[1] for send in sends]
    dispatch_us = microseconds(sends * REPEATS)

    outputs = torch.randn(tokens * sizes.ranks, sizes.top_k, sizes.hidden, dtype=torch.bfloat16)
    norm = Norm(torch.ones(sizes.hidden), 1e-6)

    def bring_back(x: Rows, arrived: Routes, link: Link) -> None:
        add_norm(x.values, [combine(Terms(outputs, arrived.weights), tokens, link)], norm)

    returns = map(partial(partial, bring_back), xs.values(), arrivals, links.values())
    combine_us = microseconds([*returns] * REPEATS)
    for link in links.values():
        link.check()

    copies = statistics.fmean(float(link.sent[:tokens].sum()) for link in links.values())
    x, own = next(iter(xs.values())), next(iter(routes.values()))
    payload = x.fp8 or [x.values]
    sent = sum(part[0].nbytes for part in payload) * (tokens + copies)
    # The norm that adds up the ranks' answers also reads a row and writes two.
    returned = x.values[0].nbytes * (tokens * (sizes.top_k + 3) + 2 * copies)
    return [dispatch_us, sent, combine_us, returned, permute_and_sum(payload, own, x.values)]


def permute_and_sum(payload: Sequence[Tensor], routes: Routes, like: Tensor) -> float:
    tokens, top_k = routes.slots.shape
    results, weights = like.repeat(top_k, 1), routes.weights[:, None].to(like.dtype)

    def run() -> None:
        order = routes.slots.flatten().argsort()
        for part in payload:
            part.view(torch.uint8).index_select(0, order // top_k)
        back = torch.empty_like(order).scatter_(0, order, torch.arange(len(order)))
        weights @ results.index_select(0, back).view(tokens, top_k, -1)

    return microseconds([run] * REPEATS)


def median_over_ranks(values: list[float]) -> list[float]:
    if not dist.is_initialized():
        return values
    gathered: list = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, values)
    return [statistics.median(each) for each in zip(*gathered, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--virtual-ranks", type=int)
    parser.add_argument("--hidden", type=int, nargs="+", default=[1024, 2880, 4096, 7168])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 512, 4096])
    parser.add_argument("--payloads", nargs="+", choices=("bf16", "fp8"), default=["bf16", "fp8"])
    parser.add_argument("--experts", type=int, default=512)
    parser.add_argument("--top-k", type=int, default=10)
    parser.add_argument("--load", type=Path, help="route as its first layer does, not perfectly")
    parser.add_argument("--layers", type=int, default=1, help="that the load file has")
    args = parser.parse_args()
    if not (args.virtual_ranks or "RANK" in os.environ):
        parser.error("start it with torchrun, or give --virtual-ranks")
    rank = int(os.environ.get("RANK", 0))
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if not args.virtual_ranks:
        dist.init_process_group("gloo")
    ranks, load = args.virtual_ranks or dist.get_world_size(), None
    if args.load:
        load = torch.from_numpy(read_halves(args.load, range(args.layers), args.experts).sum(0)[0])
    torch.manual_seed(rank)
    torch.set_default_device("cuda")
    say = print if rank == 0 else lambda line: None

    source, target = torch.randn(2, 1 << 28)
    copy = partial(torch.neg, source, out=target)  # a graph runs `copy_` as a slower memcpy
    rate = 2 * source.nbytes / microseconds([copy]) / 1e6
    kind = "virtual ranks on one GPU" if args.virtual_ranks else "ranks"
    say(f"{ranks} {kind}; {torch.cuda.get_device_name()} copies at {rate:.2f} TB/s")
    say("hidden payload tokens  dispatch us  TB/s  combine us  TB/s  torch us")
    for hidden in args.hidden:
        sizes = Sizes(max(args.tokens), ranks, -(-args.experts // ranks), args.top_k, hidden)
        if args.virtual_ranks:
            links = dict(enumerate(virtual_ranks(sizes, "cuda")))
        else:
            links = {rank: connect(sizes, seconds=60)}
        for payload, tokens in itertools.product(args.payloads, args.tokens):
            figures = measure(links, tokens, payload == "fp8", load)
            out_us, out, back_us, back, peer_us = median_over_ranks(figures)
            say(
                f"{hidden:6} {payload:>7} {tokens:6} {out_us:12.1f} {out / out_us / 1e6:5.2f}"
                f" {back_us:11.1f} {back / back_us / 1e6:5.2f} {peer_us:9.1f}"
            )


if __name__ == "__main__":
    main()
