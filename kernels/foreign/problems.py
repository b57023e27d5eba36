"""Another engine's two expert GEMMs, which share their settings, on made-up inputs."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from bringup.kernels import problems
from bringup.kernels.footprint import Tile
from bringup.kernels.foreign import BLOCK, Shard
from bringup.kernels.foreign.kernel import Blocks, Gemm, Kernel, Operand
from bringup.kernels.foreign.sglang import Sglang
from bringup.kernels.foreign.vllm import Vllm
from bringup.kernels.formats import Fp8
from bringup.kernels.route import Routes
from bringup.kernels.table import TOKEN_COUNTS, Settings, Table
from bringup.kernels.timer import Problem

KERNELS: dict[str, Callable[[Shard], Kernel]] = {"vllm": Vllm, "sglang": Sglang}


def expert_problems(name: str, kernel: Kernel, shard: Shard, load: Tensor) -> Iterator[Problem]:
    """load: [layers, experts] tokens routed. This GPU's slots stand for the first experts."""
    key = f"{name} {shard.format} E={shard.slots} N={shard.width}"
    space = dict(kernel.space)
    if shard.block:  # a step has one scale: vLLM shortens a longer one, and SGLang gets it wrong
        space["BLOCK_SIZE_K"] = [depth for depth in space["BLOCK_SIZE_K"] if depth <= BLOCK]
    shapes = (2 * shard.width, shard.hidden), (shard.hidden, shard.width)
    itemsize = 1 if shard.block else problems.DTYPE.itemsize
    copies = int(problems.MOST_BYTES / (3 * shard.slots * shard.hidden * shard.width * itemsize))
    layers = [
        [_weights(shard, *shape) for shape in shapes]
        for _ in range(min(max(copies, 1), problems.CALLS))
    ]
    loads = problems.some_layers(load, problems.CALLS)
    for tokens in TOKEN_COUNTS:
        drawn = (problems.draw_routes(each, tokens, shard.top_k) for each in loads)
        routes = problems.busiest_first(problems.own_routes(each, shard.slots, 1) for each in drawn)
        step = _Step(key, kernel, shard, layers, routes)
        calls = [partial(step.run, call) for call in range(len(routes))]
        tiles = partial(_tiles, itemsize)
        yield Problem(key, tokens, space, kernel.default(tokens), calls, step.check, tiles)


class _Step:
    """One token count, with other routes for each call."""

    def __init__(
        self,
        key: str,
        kernel: Kernel,
        shard: Shard,
        layers: Sequence[Sequence[Operand]],
        routes: Sequence[Routes],
    ) -> None:
        self._key, self._kernel, self._routes = key, kernel, routes
        tokens, top_k = routes[0].slots.shape
        inputs = _rows(shard, tokens, shard.hidden), _rows(shard, tokens * top_k, shard.width)
        outs = [_normal(tokens, top_k, weight.values.shape[1]) for weight in layers[0]]
        self._layers = [list(map(Gemm, inputs, each, outs, (False, True))) for each in layers]
        self._blocks, self._expected = cache(self._align), cache(self._reference)

    def run(self, call: int, table: Table) -> None:
        routes = self._routes[call]
        settings = table.entries[self._key][len(routes.slots)]
        blocks = self._blocks(settings["BLOCK_SIZE_M"])[call]
        for gemm in self._layers[call % len(self._layers)]:
            self._kernel.multiply(gemm, routes, blocks, settings)

    def check(self, table: Table) -> tuple[Tensor, Tensor]:
        outs = [gemm.out.fill_(torch.nan) for gemm in self._layers[0]]
        self.run(0, table)
        own = self._routes[0].slots >= 0
        return torch.cat(outs, 2)[own], self._expected()[own]

    def _align(self, block_m: int) -> list[Blocks]:
        """For all calls at once, since only the first runs before a graph is captured."""
        return [self._kernel.align(routes.slots, block_m) for routes in self._routes]

    def _reference(self) -> Tensor:
        routes, results = self._routes[0], []
        for gemm in self._layers[0]:
            x, scales = gemm.x.values.float(), gemm.x.scales
            if scales is not None:
                x = x * scales.repeat_interleave(BLOCK, dim=1)
            x = x.view(len(gemm.out), -1, x.shape[1]).expand(-1, gemm.out.shape[1], -1)
            out = torch.zeros_like(gemm.out, dtype=torch.float32)
            for slot in routes.slots[routes.slots >= 0].unique().tolist():
                taken = (routes.slots == slot).nonzero(as_tuple=True)
                out[taken] = x[taken] @ _matrix(gemm.weight, slot).T
            results.append(out * routes.weights[:, :, None] if gemm.is_down else out)
        return torch.cat(results, 2).to(problems.DTYPE)


def _tiles(itemsize: int, use: Settings) -> list[Tile]:
    rows, columns, depth = (use[f"BLOCK_SIZE_{axis}"] for axis in "MNK")
    step_bytes = (rows + columns) * depth * itemsize
    return [Tile(rows, columns, use["num_warps"], use["num_stages"], step_bytes)]


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=problems.DTYPE, device=problems.DEVICE)


def _scales(*shape: int) -> Tensor:
    return torch.rand(shape, device=problems.DEVICE) + 0.5


def _rows(shard: Shard, rows: int, width: int) -> Operand:
    if not shard.block:
        return Operand(_normal(rows, width) * width**-0.5, None)
    codes = _normal(rows, width).to(torch.float8_e4m3fn)
    return Operand(codes, _scales(rows, width // BLOCK) * width**-0.5)


def _weights(shard: Shard, n: int, k: int) -> Operand:
    if not shard.block:
        return Operand(_normal(shard.slots, n, k), None)
    codes = torch.empty(shard.slots, n, k, dtype=torch.float8_e4m3fn, device=problems.DEVICE)
    for matrix in codes:  # all at once would take three times the memory
        matrix.copy_(_normal(n, k))
    return Operand(codes, _scales(shard.slots, n // BLOCK, k // BLOCK))


def _matrix(weight: Operand, slot: int) -> Tensor:
    if weight.scales is None:
        return weight.values[slot].float()
    return Fp8(weight.values[slot], weight.scales[slot]).dequantize(torch.float32)
