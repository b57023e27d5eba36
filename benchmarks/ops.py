"""Times each Triton op at a model's shapes, beside its peers: `python -m benchmarks.ops`.

Needs a GPU, vLLM and fla-core. A percentage is the share of the GPU's read rate that an op reaches,
over the weights or caches that it must read.
"""

import argparse
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks import peers
from bringup.kernels import problems
from bringup.kernels.attention import Heads, KvCache
from bringup.kernels.batch import CHUNK, Batch
from bringup.kernels.experts import Experts
from bringup.kernels.formats import FORMATS, Fp8
from bringup.kernels.gpu_ops import gpu_ops
from bringup.kernels.launch import TRITON, compile_only
from bringup.kernels.linear import Rows
from bringup.kernels.norm import Norm
from bringup.kernels.ops import Ops
from bringup.kernels.route import Router
from bringup.kernels.sizes import JOURNAL, PAGE
from bringup.kernels.table import Choice
from bringup.kernels.timing import Call, microseconds

BF16, HEAD, STATE = torch.bfloat16, 256, 128
PROMPTS = 1024, 8192  # tokens


class Shape(NamedTuple):
    """Of one rank."""

    hidden: int
    experts: int
    slots: int
    top_k: int
    width: int
    heads: int  # of attention; DeltaNet has twice as many. With none, only experts are timed
    ranks: int


SHAPES = {
    "35b": Shape(2048, 256, 256, 8, 512, 16, ranks=1),
    "397b": Shape(4096, 576, 144, 10, 1024, 32, ranks=4),
    "granite": Shape(1024, 32, 32, 8, 512, 0, ranks=1),
}


@cache
def bytes_per_us() -> float:
    block = torch.randn(1 << 30)
    return block.nbytes / microseconds([block.sum])


def timed(calls: list[Call], read: float = 0) -> str:
    with compile_only():
        calls[0]()
    us = microseconds(calls)
    return f"{us:.1f}" + f" ({read / us / bytes_per_us():.0%})" * bool(read)


def report(name: str, **times: object) -> None:
    print(f"{name:40}", *(f" {who} {us}" for who, us in times.items()))


def experts(ops: Ops, shape: Shape, token_counts: list[int]) -> None:
    """From the routes to each route's result. Tokens are those of each rank."""
    counts = [tokens * shape.ranks for tokens in token_counts]
    load, times = torch.ones(shape.experts), {}
    for name in FORMATS:
        weights = _experts(ops, shape, name)
        size = sum(t.nbytes for (w,) in weights.matrices for t in (w.values, *w.scales))
        for tokens in counts:
            x = problems.activations(tokens, shape.hidden, name == "fp8")
            drawn = [problems.draw_routes(load, tokens, shape.top_k) for _ in range(problems.CALLS)]
            routes = [problems.own_routes(each, shape.slots, shape.ranks) for each in drawn]
            active = sum(len(each.slots[each.slots >= 0].unique()) for each in routes) / len(routes)
            calls = [partial(ops.experts, x, each, weights) for each in routes]
            times[name, tokens] = timed(calls, size * active / shape.slots)
    for tokens in counts:
        report(f"experts, {tokens} tokens", **{name: times[name, tokens] for name in FORMATS})


def layer(ops: Ops, shape: Shape, token_counts: list[int]) -> None:
    """Ours from the router to the weighted sum and the next norm; vLLM's two FP8 GEMMs alone."""
    shape = shape._replace(experts=shape.slots)
    weights, norm = _experts(ops, shape, "fp8"), Norm(torch.ones(shape.hidden), 1e-6)
    slots = torch.arange(shape.slots).int()
    routers = [
        Router(weight / 50, shape.top_k, slots[:, None], torch.ones_like(slots))
        for weight in torch.randn(problems.CALLS, shape.slots, shape.hidden, dtype=BF16)
    ]

    def run(x: Rows, router: Router, batch: Batch) -> None:
        routes, _ = ops.route(x, router, batch)
        ops.add_norm(x.values, [ops.experts(x, routes, weights)], norm)

    sizes = shape.slots, shape.top_k, shape.hidden, shape.width
    for tokens, vllm in peers.vllm_expert_gemms(token_counts, *sizes).items():
        x, batch = (
            problems.activations(tokens, shape.hidden, True),
            problems.decode_batch(tokens, 0),
        )
        ours = timed([partial(run, x, router, batch) for router in routers])
        report(f"FP8 layer, {tokens} tokens", ours=ours, vLLM=f"{vllm:.1f}")


def linear(ops: Ops, shape: Shape, token_counts: list[int]) -> None:
    """DeltaNet's two projections."""
    values = 2 * shape.heads * STATE
    for op, n, k in (
        (ops.linear, 32 * STATE + 2 * values, shape.hidden),
        (ops.linear_terms, shape.hidden, values),
    ):
        plain = torch.randn(24, n, k, dtype=BF16)
        packed = [ops.pack([Fp8.quantize(weight)], BF16) for weight in plain]
        for tokens in token_counts:
            x = problems.activations(tokens, k, True)
            ours = timed([partial(op, x, weight) for weight in packed], n * k)
            cublas = timed([partial(F.linear, x.values, weight) for weight in plain])
            report(f"linear {n} x {k}, {tokens} tokens", fp8=ours, cuBLAS_bf16=cublas)


def delta_net(ops: Ops, shape: Shape, token_counts: list[int]) -> None:
    """Ours includes the convolution and the gated norm; the peers' do not."""
    heads = 2 * shape.heads
    weights = problems.random_delta_weights(16, heads, STATE, taps=4)
    for sequences in (count for count in token_counts if count <= 256):
        inputs = *problems.delta_net_inputs(weights, sequences), weights
        states = [problems.random_state(weights, sequences) for _ in range(JOURNAL)]
        batches = [problems.decode_batch(sequences, age + 1) for age in range(JOURNAL)]
        calls = [
            partial(ops.delta_net, *inputs, *each) for each in zip(states, batches, strict=True)
        ]
        ours = timed(calls, states[0].matrix.nbytes * (1 + 1 / JOURNAL))
        vllm = peers.vllm_delta_net_decode(sequences, heads)
        report(f"DeltaNet decode, {sequences} sequences", ours=ours, vLLM=f"{vllm:.1f}")


def delta_net_prefill(ops: Ops, shape: Shape, token_counts: list[int]) -> None:
    heads = 2 * shape.heads
    weights = problems.random_delta_weights(16, heads, STATE, taps=4)
    for tokens in PROMPTS:
        inputs = *problems.delta_net_inputs(weights, tokens), weights
        state, batch = problems.random_state(weights, 1), prompt_batch(tokens)
        ours = timed([partial(ops.delta_net, *inputs, state, batch)] * 2)
        fla = peers.fla_delta_net_prefill(tokens, heads)
        report(f"DeltaNet prefill, {tokens} tokens", ours=ours, fla=f"{fla:.1f}")


def attention(ops: Ops, shape: Shape, token_counts: list[int]) -> None:
    for sequences, length in (1, 8192), (128, 256), (200, 2048), (400, 8704), (64, 32768):
        pages = torch.randperm(sequences * length // PAGE).int().view(sequences, -1)
        batch = replace(problems.decode_batch(sequences, 0, length - 1), pages=pages)
        read = sequences * length * 4 * HEAD * BF16.itemsize
        ours = timed(attention_calls(ops, shape, batch), read)
        report(f"attention decode, {sequences} x {length}", ours=ours)


def attention_prefill(ops: Ops, shape: Shape, token_counts: list[int]) -> None:
    for length in PROMPTS:
        times = peers.sdpa_prefill(length, shape.heads, 2, HEAD)
        others = {backend: f"{us:.1f}" for backend, us in times.items()}
        ours = timed(attention_calls(ops, shape, prompt_batch(length)))
        report(f"attention prefill, {length} tokens", ours=ours, **others)


def attention_calls(ops: Ops, shape: Shape, batch: Batch) -> list[Call]:
    """They include the norms, the rotation, the cache write and the gate."""
    norm = Norm(torch.ones(HEAD), 1e-6)
    heads = Heads(shape.heads, HEAD**-0.5, True, torch.rand(32768, 2, 32), (norm, norm))
    qkv = torch.randn(len(batch.slots), (2 * shape.heads + 4) * HEAD, dtype=BF16)
    sizes, copies = (2, 2, batch.pages.numel(), PAGE, HEAD), 2 + 1024 // batch.pages.numel()
    caches = [KvCache(*torch.randn(sizes, dtype=BF16)) for _ in range(min(copies, 12))]
    return [partial(ops.attention, qkv, heads, each, batch, None) for each in caches]


def prompt_batch(length: int) -> Batch:
    rows = torch.arange(length, dtype=torch.int32)
    spans = torch.tensor([[0, 0, length, 0]]).int()
    chunks = torch.tensor([[0, row, CHUNK, row] for row in range(0, length, CHUNK)]).int()
    return Batch(0 * rows, rows, rows[:0], spans, chunks, rows[None, : length // PAGE], length)


def _experts(ops: Ops, shape: Shape, format: str) -> Experts:
    sizes = *[(shape.width, shape.hidden)] * 2, (shape.hidden, shape.width)
    mlp = [FORMATS[format].quantize(torch.randn(size) / 50) for size in sizes]
    return ops.pack_experts([mlp] * shape.slots, BF16)


OPS = {
    op.__name__: op
    for op in (experts, layer, linear, delta_net, delta_net_prefill, attention, attention_prefill)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["35b"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128, 1024, 4096])
    parser.add_argument("--table", default="shipped", help="as engine.launch_table")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    gpu = torch.cuda.get_device_name()
    choice = Choice(args.table, gpu, TRITON)
    print(f"{gpu} reads {bytes_per_us() / 1e6:.2f} TB/s. Times are microseconds")
    for shape in args.shapes:
        print(shape)
        for op in args.ops:
            if SHAPES[shape].heads or OPS[op] in (experts, layer):
                OPS[op](gpu_ops(choice.table), SHAPES[shape], args.tokens)
    print(f"launch table: {choice.report()}")


if __name__ == "__main__":
    main()
