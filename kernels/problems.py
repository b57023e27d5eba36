"""The ops that have launch settings, on made-up inputs of a model's shapes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import cycle, islice

import torch
from torch import Tensor

from bringup.kernels.batch import Batch
from bringup.kernels.delta_net import DeltaState, DeltaWeights, decode
from bringup.kernels.delta_net.gpu import delta_net
from bringup.kernels.experts import Experts, Mlp
from bringup.kernels.experts import gpu as experts
from bringup.kernels.footprint import Tile
from bringup.kernels.formats import Matrix
from bringup.kernels.linear import Packed, Rows
from bringup.kernels.linear import gpu as linear
from bringup.kernels.norm import Norm
from bringup.kernels.norm.gpu import add_norm
from bringup.kernels.ops import REFERENCE
from bringup.kernels.route import Routes
from bringup.kernels.sizes import JOURNAL
from bringup.kernels.table import SPACES, TOKEN_COUNTS, Settings, Table
from bringup.kernels.terms import Terms
from bringup.kernels.timer import Problem

DEVICE, DTYPE = "cuda", torch.bfloat16
CALLS = 8  # in one timing, at the least
COLD_BYTES = 200e6  # several times any L2 cache
MOST_BYTES = 16e9  # in all the copies of experts. Such large ones outgrow L2 by their routes alone
DECODE_COUNTS = tuple(count for count in TOKEN_COUNTS if count <= 256)


def linear_problems(parts: Sequence[Matrix], in_terms: bool = False) -> Iterator[Problem]:
    op = linear.linear_terms if in_terms else linear.linear
    weight, plain = linear.pack(parts, DTYPE), REFERENCE.pack(parts, DTYPE)
    copies = [_clone(weight) for _ in range(_copies_needed(weight))]
    key, tiles = linear.table_key(weight), partial(_linear_tiles, weight)
    for tokens in TOKEN_COUNTS:
        x = activations(tokens, parts[0].shape[1], weight.fp8_input)
        calls = [partial(op, x, copy) for copy in copies]
        split = linear.parts_of(tokens, weight) if in_terms else 1
        default = linear.default_settings(tokens, weight, split)
        check = _checker(calls[0], partial(REFERENCE.linear, x, plain))
        yield Problem(key, tokens, SPACES["linear"], default, calls, check, tiles)


def expert_problems(
    mlps: Sequence[Mlp], load: Tensor, top_k: int, ranks: int = 1
) -> Iterator[Problem]:
    """load: [layers, experts] tokens routed. This rank's slots stand for the first experts."""
    weights, plain = experts.pack_experts(mlps, DTYPE), REFERENCE.pack_experts(mlps, DTYPE)
    key, tiles = experts.table_key(weights), partial(_expert_tiles, weights)
    copies = _expert_copies(weights)
    for tokens in TOKEN_COUNTS:
        x = activations(tokens, mlps[0][0].shape[1], weights.gate_up[0].fp8_input)
        drawn = [draw_routes(each, tokens, top_k) for each in some_layers(load, len(copies))]
        routes = busiest_first(own_routes(each, len(mlps), ranks) for each in drawn)
        calls = [partial(experts.experts, x, *each) for each in zip(routes, copies, strict=True)]
        default = experts.default_settings(tokens * top_k, weights, ranks)
        check = _checker(calls[0], partial(REFERENCE.experts, x, routes[0], plain))
        yield Problem(key, tokens, SPACES["experts"], default, calls, check, tiles)


def mlp_problems(mlp: Mlp) -> Iterator[Problem]:
    weights, plain = experts.pack_experts([mlp], DTYPE), REFERENCE.pack_experts([mlp], DTYPE)
    key, tiles = experts.table_key(weights), partial(_expert_tiles, weights)
    copies = _expert_copies(weights)
    for tokens in TOKEN_COUNTS:
        x = activations(tokens, mlp[0].shape[1], weights.gate_up[0].fp8_input)
        calls = [partial(experts.mlp, x, copy) for copy in copies]
        default = experts.default_settings(tokens, weights)
        check = _checker(calls[0], partial(REFERENCE.mlp, x, plain))
        yield Problem(key, tokens, SPACES["experts"], default, calls, check, tiles)


def delta_net_problems(weights: DeltaWeights) -> Iterator[Problem]:
    """Decode, with a step for each place in the journal, so that its fold counts in proportion."""
    states = [random_state(weights, max(DECODE_COUNTS)) for _ in range(JOURNAL)]
    for tokens in DECODE_COUNTS:
        inputs = (*delta_net_inputs(weights, tokens), weights)
        calls = [
            partial(delta_net, *inputs, state, decode_batch(tokens, age))
            for age, state in enumerate(states, start=1)
        ]
        # The reference keeps no journal, so the two agree on a state only when it is empty.
        first = decode_batch(tokens, age=0)

        def run(
            op: Callable, *table: Table, inputs: tuple = inputs, batch: Batch = first
        ) -> Tensor:
            return op(*inputs, random_state(weights, len(batch.ages)), batch, *table).values

        check = _checker(partial(run, delta_net), partial(run, REFERENCE.delta_net))
        default = decode.default_settings(tokens)
        yield Problem(
            decode.table_key(states[0]), tokens, SPACES["delta_net"], default, calls, check
        )


def activations(tokens: int, width: int, fp8: bool) -> Rows:
    """As a norm hands them on."""
    norm = Norm(torch.ones(width, device=DEVICE), 1e-6, fp8_output=fp8)
    return add_norm(torch.randn(tokens, width, dtype=DTYPE, device=DEVICE), (), norm)[1]


def draw_routes(load: Tensor, tokens: int, top_k: int) -> Routes:
    slots = (load.to(DEVICE) + 1.0).expand(tokens, -1).multinomial(top_k).int()
    return Routes(slots, torch.rand(slots.shape, device=DEVICE))


def own_routes(routes: Routes, slots: int, ranks: int) -> Routes:
    """As they reach the first rank."""
    own = routes.slots < slots
    return Routes(torch.where(own, routes.slots, -1), routes.weights * own, ranks)


def some_layers(load: Tensor, count: int) -> Tensor:
    return load[torch.linspace(0, len(load) - 1, count).long()]


def busiest_first(routes: Iterable[Routes]) -> list[Routes]:
    """The first call is the one checked, and a few tokens may send this rank nothing."""
    return sorted(routes, key=lambda each: int((each.slots < 0).sum()))


def random_delta_weights(key_heads: int, heads: int, size: int, taps: int) -> DeltaWeights:
    conv = torch.randn(taps, (2 * key_heads + heads) * size, device=DEVICE)
    rate, bias = torch.rand(2, heads, device=DEVICE)
    return DeltaWeights(key_heads, conv, -rate, bias, Norm(torch.ones(size, device=DEVICE), 1e-6))


def delta_net_inputs(weights: DeltaWeights, tokens: int) -> tuple[Tensor, Tensor]:
    heads = len(weights.dt_bias)
    widths = weights.conv.shape[1] + heads * len(weights.norm.weight), 2 * heads
    qkvz, ab = (torch.randn(tokens, width, dtype=DTYPE, device=DEVICE) for width in widths)
    return qkvz, ab


def random_state(weights: DeltaWeights, slots: int) -> DeltaState:
    """The same in every call."""
    state = DeltaState.allocate(slots, weights, DTYPE, torch.device(DEVICE))
    generator = torch.Generator(DEVICE).manual_seed(0)
    for tensor in state:
        tensor.normal_(std=0.1, generator=generator)
    return state


def decode_batch(sequences: int, age: int, position: int = 100) -> Batch:
    slots = torch.arange(sequences, dtype=torch.int32, device=DEVICE)
    positions, ages = torch.full_like(slots, position), torch.full_like(slots, age)
    none = slots.new_empty(0, 4)
    return Batch(slots, positions, ages, none, none, none, sequences)


def _checker(
    op: Callable[[Table], Tensor | Terms], reference: Callable[[], Tensor | Terms]
) -> Callable[[Table], tuple[Tensor, Tensor]]:
    def whole(result: Tensor | Terms) -> Tensor:
        return result.total() if isinstance(result, Terms) else result

    def check(table: Table) -> tuple[Tensor, Tensor]:
        # The allocator hands this output's memory to the next, where it could pass as written.
        stale = op(table)
        (stale.values if isinstance(stale, Terms) else stale).fill_(torch.nan)
        del stale
        return whole(op(table)), whole(expected())

    expected = cache(reference)
    return check


def _linear_tiles(weight: Packed, use: Settings) -> list[Tile]:
    return [_tile(weight, use["block_m"], use["block_n"], use["warps"], use["stages"])]


def _expert_tiles(weights: Experts, use: Settings) -> list[Tile]:
    (gate_up,), (down,) = weights.matrices
    return [
        _tile(gate_up, use["block_m"], 2 * use["up_block_n"], use["up_warps"], use["up_stages"]),
        _tile(down, use["block_m"], use["down_block_n"], use["down_warps"], use["down_stages"]),
    ]


def _tile(weight: Packed, rows: int, columns: int, warps: int, stages: int) -> Tile:
    row = linear.gemm_of(weight).DEPTH.value * (1 if weight.fp8_input else DTYPE.itemsize)
    column = weight.values.shape[-1] * weight.values.itemsize
    return Tile(rows, columns, warps, stages, rows * row + columns * column)


def _expert_copies(weights: Experts) -> list[Experts]:
    """One for each call. They repeat if there is no room for so many."""
    (gate_up,), (down,) = weights.matrices
    count = _copies_needed(gate_up)
    distinct = min(count, int(MOST_BYTES / (gate_up.values.nbytes + down.values.nbytes)))
    clones = (Experts([_clone(gate_up)], [_clone(down)]) for _ in range(distinct - 1))
    return list(islice(cycle([weights, *clones]), count))


def _copies_needed(weight: Packed) -> int:
    return min(max(int(COLD_BYTES / weight.values.nbytes), CALLS), 4 * CALLS)


def _clone(weight: Packed) -> Packed:
    return weight._replace(values=weight.values.clone())
