"""Times each Triton op at Qwen3.5-35B's shape, beside its peers: `python -m benchmarks.ops`.

Needs a GPU, vLLM and fla-core. `--table FILE` uses a launch table from `tune`.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import peers
from bringup.kernels import problems
from bringup.kernels.attention import Heads, KvCache
from bringup.kernels.batch import CHUNK, Batch
from bringup.kernels.formats import FORMATS, Fp8
from bringup.kernels.gpu_ops import gpu_ops
from bringup.kernels.launch import compile_only
from bringup.kernels.norm import Norm
from bringup.kernels.sizes import PAGE
from bringup.kernels.table import Table
from bringup.kernels.timing import microseconds

EXPERTS, TOP_K, HIDDEN, WIDTH = 256, 8, 2048, 512
TOKENS = 1, 16, 128, 1024, 4096
BF16 = torch.bfloat16


def report(name: str, **times: float) -> None:
    print(f"{name:44}" + "".join(f"  {who} {us:7.1f} us" for who, us in times.items()))


def timed(cases, table: Table, counts=TOKENS) -> dict[int, float]:
    times = {}
    for problem in cases:
        if problem.tokens in counts:
            with compile_only():
                problem.calls[0](table)
            times[problem.tokens] = microseconds([partial(call, table) for call in problem.calls])
    return times


def experts(table: Table) -> None:
    """Ours from the routes to the weighted sum; vLLM's two FP8 GEMMs alone."""
    shapes = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
    times = {}
    for name in ("bf16", "fp8", "nvfp4"):
        mlps = [[FORMATS[name].quantize(torch.randn(shape) / 50) for shape in shapes]] * EXPERTS
        times[name] = timed(problems.expert_problems(mlps, torch.ones(1, EXPERTS), TOP_K), table)
    times["vLLM"] = peers.vllm_expert_gemms(TOKENS, EXPERTS, TOP_K, HIDDEN, WIDTH)
    for tokens in TOKENS:
        report(f"experts, {tokens} tokens", **{who: us[tokens] for who, us in times.items()})


def linear(table: Table) -> None:
    for n, k in (12288, 2048), (2048, 4096):
        ours = timed(problems.linear_problems([Fp8.quantize(torch.randn(n, k))]), table)
        weights = [torch.randn(n, k, dtype=BF16) for _ in range(16)]
        for tokens in TOKENS:
            x = torch.randn(tokens, k, dtype=BF16)
            cublas = microseconds([partial(F.linear, x, weight) for weight in weights])
            report(f"linear {n} x {k}, {tokens} tokens", fp8=ours[tokens], cuBLAS_bf16=cublas)


def delta_net(table: Table) -> None:
    """Ours includes the convolution and the gated norm; the peers' do not."""
    weights = problems.random_delta_weights(key_heads=16, heads=32, size=128, taps=4)
    ours = timed(problems.delta_net_problems(weights), table, (1, 128))
    for sequences, us in ours.items():
        vllm = peers.vllm_delta_net_decode(sequences)
        report(f"DeltaNet decode, {sequences} sequences", ours=us, vLLM=vllm)
    inputs = *problems.delta_net_inputs(weights, 8192), weights, problems.random_state(weights, 1)
    us = microseconds([partial(gpu_ops(table).delta_net, *inputs, prompt_batch(8192))] * 2)
    report("DeltaNet prefill, 8192 tokens", ours=us, fla=peers.fla_delta_net_prefill(8192))


def attention(table: Table) -> None:
    """Ours includes the norms, the rotation, the cache write and the gate."""
    norm = Norm(torch.ones(256), 1e-6)
    heads = Heads(16, 256**-0.5, True, torch.rand(32768, 2, 32), (norm, norm))

    def ours(batch: Batch) -> float:
        qkv = torch.randn(len(batch.slots), 36 * 256, dtype=BF16)
        shape = 2, 2, batch.pages.numel(), PAGE, 256
        caches = [KvCache(*torch.randn(shape, dtype=BF16)) for _ in range(4)]
        return microseconds(
            [partial(gpu_ops(table).attention, qkv, heads, c, batch) for c in caches]
        )

    for sequences, length in (1, 8192), (128, 256), (200, 2048), (64, 32768):
        batch = problems.decode_batch(sequences, age=0, position=length - 1)
        pages = torch.randperm(sequences * length // PAGE).int().view(sequences, -1)
        us = ours(Batch(**vars(batch) | {"pages": pages}))
        rate = sequences * length * 2 * 2 * 256 * BF16.itemsize / us / 1e6
        report(f"attention decode, {sequences} x {length}: {rate:.2f} TB/s", ours=us)
    for length in 1024, 8192:
        q, k, v = (torch.randn(1, count, length, 256, dtype=BF16) for count in (16, 2, 2))
        sdpa = partial(F.scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
        times = {"ours": ours(prompt_batch(length))}
        for backend in SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION:
            with sdpa_kernel(backend):
                times[backend.name] = microseconds([sdpa] * 4)
        report(f"attention prefill, {length} tokens", **times)


def prompt_batch(length: int) -> Batch:
    rows = torch.arange(length, dtype=torch.int32)
    spans = torch.tensor([[0, 0, length, 0]]).int()
    chunks = torch.tensor([[0, row, CHUNK, row] for row in range(0, length, CHUNK)]).int()
    return Batch(
        0 * rows, rows, rows, rows[:0], spans, chunks, rows[None, : length // PAGE], length
    )


OPS = {op.__name__: op for op in (experts, linear, delta_net, attention)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS)
    parser.add_argument("--table", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    block = torch.randn(1 << 30)
    rate = block.nbytes / microseconds([block.sum]) / 1e6
    print(f"{torch.cuda.get_device_name()} reads {rate:.2f} TB/s")
    for op in arguments.ops:
        OPS[op](Table.load(arguments.table) if arguments.table else Table())
