import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from bringup.kernels import batch as layout
from bringup.kernels import sizes as cache_sizes
from bringup.kernels import tiles
from bringup.kernels.attention import Heads, KvCache
from bringup.kernels.batch import Batch
from bringup.kernels.gemm.fp8 import empty_rows
from bringup.kernels.launch import await_inputs, launch
from bringup.kernels.linear import Rows
from bringup.kernels.tiles import inverse_rms, store_rows

PAGE = tl.constexpr(cache_sizes.PAGE)
_DECODE_PROGRAMS = 1024  # sequences are split along their length until there are about this many
_LEAST_KEYS = 256  # in a split, once there are sequences enough to fill the GPU
_MAX_SPLITS = tl.constexpr(64)
_PREFILL_TILE = 128  # tokens x query heads of one KV head
_LATENT_TILE = 32  # the same where values are latent, and so wide that more would spill
_LOG2_E = tl.constexpr(1.4426950408889634)


def attention(
    qkv: Tensor, heads: Heads, cache: KvCache, batch: Batch, latent: Tensor | None = None
) -> Rows:
    rows, decodes = len(qkv), len(batch.ages)
    kv_heads, page_count, _, size = cache.keys.shape
    group, value_size = heads.count // kv_heads, cache.values.shape[3]
    block_group = triton.next_power_of_2(group)
    sizes = {"KV_HEADS": kv_heads, "GROUP": group, "VALUE": value_size}
    paged = (*cache, page_count, batch.pages, batch.pages.stride(0))
    queries = qkv.new_empty(rows, heads.count * size)
    # The prefill kernel has no registers to spare for quantising.
    with_fp8 = heads.fp8_output and value_size % tiles.GROUP.value == 0 and not len(batch.chunks)
    out = empty_rows(rows, heads.count * value_size, qkv, with_fp8)
    gates = qkv if heads.gated else None
    scale = heads.scale * _LOG2_E.value

    q_norm, k_norm = heads.norms or (None, None)
    launch(
        _prepare,
        (rows, kv_heads),
        qkv,
        queries,
        *paged,
        batch.slots,
        batch.positions,
        heads.rotary,
        q_norm and q_norm.weight,
        k_norm and k_norm.weight,
        q_norm.eps if q_norm else 0.0,
        SIZE=size,
        GATED=heads.gated,
        PAIRS=heads.rotary.shape[2],
        BLOCK_GROUP=block_group,
        **sizes,
    )

    tile, wide = _PREFILL_TILE, max(size, value_size) > 128
    if latent is not None:  # each tile of queries takes the one KV head for a head of its own
        tile = _LATENT_TILE
        group = block_group = math.gcd(group, tile)
        kv_heads, paged = heads.count // group, (*cache, 0, *paged[3:])
        sizes |= {"KV_HEADS": kv_heads, "GROUP": group}

    most = min(triton.cdiv(heads.window or 2**31, cache_sizes.PAGE), _MAX_SPLITS.value)
    splits = min(triton.cdiv(_DECODE_PROGRAMS, max(decodes, 1) * kv_heads), most)
    partial = qkv.new_empty(decodes, heads.count, splits, value_size, dtype=torch.float32)
    log_sums = partial.new_empty(decodes, heads.count, splits)
    launch(
        _decode,
        (decodes, kv_heads, splits),
        queries,
        latent,
        *paged,
        batch.slots,
        batch.positions,
        batch.ages,
        partial,
        log_sums,
        scale,
        min(2 * decodes * kv_heads, _LEAST_KEYS),
        SIZE=size,
        WINDOW=heads.window,
        BLOCK_GROUP=max(block_group, 16),
        BLOCK_KEYS=64 if latent is None else 32,
        num_warps=4 if latent is None else 8,
        num_stages=3,
        **sizes,
    )
    launch(
        _merge,
        (decodes, heads.count),
        partial,
        log_sums,
        batch.ages,
        heads.sinks,
        gates,
        *out,
        splits,
        BLOCK_SPLITS=8 if splits <= 8 else _MAX_SPLITS.value,
        num_warps=1 if splits <= 8 else 8,
        **sizes,
    )

    tokens = min(max(tile // block_group, 1), layout.CHUNK)
    launch(
        _prefill,
        (layout.CHUNK // tokens * kv_heads, len(batch.chunks)),
        queries,
        latent,
        *paged,
        *(TensorDescriptor.from_tensor(t.flatten(0, 2), [PAGE.value, t.shape[3]]) for t in cache),
        batch.chunks,
        heads.sinks,
        gates,
        out.values,
        scale,
        SIZE=size,
        WINDOW=heads.window,
        TOKENS=tokens,
        BLOCK_GROUP=block_group,
        num_warps=8,
        num_stages=2 if wide else 3,
        **sizes,
    )
    return out


@triton.jit(do_not_specialize=["page_count", "table_width"])
def _prepare(
    Qkv, Queries, Keys, Values, page_count, Pages, table_width, Slots, Positions,
    Rotary, QNorm, KNorm, eps,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, VALUE: tl.constexpr,
    GATED: tl.constexpr, PAIRS: tl.constexpr, BLOCK_GROUP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Normalises and rotates one row's queries and key, and caches its key and value."""
    await_inputs(PDL)
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot, position = tl.load(Slots + row), tl.load(Positions + row)
    if slot < 0:
        return
    page = tl.load(Pages + slot * table_width + position // PAGE)
    STRIDE: tl.constexpr = SIZE * (2 if GATED else 1)
    source = Qkv + row * KV_HEADS * (GROUP * STRIDE + SIZE + VALUE)
    rotary, dims = Rotary + position * 2 * PAIRS, tl.arange(0, SIZE)[None, :]
    heads = kv_head * GROUP + tl.minimum(tl.arange(0, BLOCK_GROUP), GROUP - 1)[:, None]
    key = source + KV_HEADS * GROUP * STRIDE + kv_head * SIZE

    q = _rotated(source + heads * STRIDE, dims, QNorm, eps, rotary, PAIRS)
    k = _rotated(key, dims, KNorm, eps, rotary, PAIRS)
    channels = tl.arange(0, VALUE)[None, :]
    v = tl.load(source + KV_HEADS * (GROUP * STRIDE + SIZE) + kv_head * VALUE + channels)
    tl.store(Queries + (row * KV_HEADS * GROUP + heads) * SIZE + dims, q)
    place = (kv_head.to(tl.int64) * page_count + page) * PAGE + position % PAGE
    tl.store(Keys + place * SIZE + dims, k)
    tl.store(Values + place * VALUE + channels, v)


@triton.jit
def _rotated(heads, dims, Norm, eps, rotary, PAIRS: tl.constexpr):
    turns = dims < 2 * PAIRS
    partners = tl.where(dims < PAIRS, dims + PAIRS, dims - PAIRS)
    x = tl.load(heads + dims).to(tl.float32)
    partner = tl.load(heads + partners, turns, 0.0).to(tl.float32)
    if Norm is not None:
        scale = inverse_rms(x, eps)
        x *= scale * tl.load(Norm + dims)
        partner *= scale * tl.load(Norm + partners, turns, 0.0)
    cos = tl.load(rotary + dims % PAIRS, turns, 1.0)
    sin = tl.load(rotary + PAIRS + dims % PAIRS, turns, 0.0)
    return x * cos + partner * tl.where(dims < PAIRS, -sin, sin)


@triton.jit
def _queries(Queries, Latent, heads, live, SIZE: tl.constexpr, VALUE: tl.constexpr):
    """Of [n, 1] heads: [n, SIZE] for the keys, and if there are any, [n, VALUE] for the values."""
    q = tl.load(Queries + heads * SIZE + tl.arange(0, SIZE), live, 0.0)
    if Latent is None:
        return (q,)
    else:
        return q, tl.load(Latent + heads * VALUE + tl.arange(0, VALUE), live, 0.0)


@triton.jit
def _attend(
    state, q, positions, keys, values, head_row, pages, start, end, scale,
    BLOCK_KEYS: tl.constexpr, MASKED: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    """Online softmax in base 2 of `_queries` over one head's keys from `start` to `end`.

    `keys` and `values` are pointers if `MASKED`, and otherwise descriptors of whole pages.
    """
    out, highest, total = state
    SIZE: tl.constexpr = q[0].shape[1]
    VALUE: tl.constexpr = out.shape[1]
    offsets = tl.arange(0, BLOCK_KEYS)
    key_tile = offsets[:, None] * SIZE + tl.arange(0, SIZE)
    value_tile = offsets[:, None] * VALUE + tl.arange(0, VALUE)
    for first in range(start, end, BLOCK_KEYS):
        place = head_row + tl.load(pages + first // PAGE) * PAGE + first - first // PAGE * PAGE
        if MASKED:  # what lies past the end was never written, and may be NaN
            live = (first + offsets < end)[:, None]
            k = tl.load(keys + place.to(tl.int64) * SIZE + key_tile, live, 0.0)
            v = tl.load(values + place.to(tl.int64) * VALUE + value_tile, live, 0.0)
        else:
            k, v = keys.load([place, 0]), values.load([place, 0])
        scores = tl.dot(q[0], tl.trans(k))
        if len(q) == 2:
            scores = tl.dot(q[1], tl.trans(v), scores)
        if MASKED:
            scores = tl.where(first + offsets <= positions, scores, -float("inf"))
        if WINDOW is not None:
            scores = tl.where(first + offsets > positions - WINDOW, scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1) * scale)
        odds, shrink = tl.exp2(scores * scale - higher[:, None]), tl.exp2(highest - higher)
        out = tl.dot(odds.to(v.dtype), v, out * shrink[:, None])
        highest, total = higher, total * shrink + tl.sum(odds, 1)
    return out, highest, total


@triton.jit
def _window_start(position, WINDOW: tl.constexpr, BLOCK_KEYS: tl.constexpr):
    """Where the first block of keys begins that this position sees."""
    start = 0
    if WINDOW is not None:
        start = tl.maximum(position + 1 - WINDOW, 0) // BLOCK_KEYS * BLOCK_KEYS
    return start


@triton.jit
def _no_keys_yet(QUERIES: tl.constexpr, VALUE: tl.constexpr):
    lowest = tl.full((QUERIES,), -1e30, tl.float32)
    return tl.zeros((QUERIES, VALUE), tl.float32), lowest, tl.zeros((QUERIES,), tl.float32)


@triton.jit
def _store_gated(
    Out, Fp8, Gates, out, rows, heads, live, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr,
):  # fmt: skip
    dims = tl.arange(0, SIZE)[None, :]
    if Gates is not None:
        gates = Gates + (rows * KV_HEADS * (2 * GROUP + 2) + 2 * heads + 1) * SIZE + dims
        out *= tl.sigmoid(tl.load(gates, live).to(tl.float32))
    store_rows(Out, Fp8, (rows * KV_HEADS * GROUP + heads) * SIZE, out, live)


@triton.jit(do_not_specialize=["page_count", "table_width", "least_keys"])
def _decode(
    Queries, Latent, Keys, Values, page_count, Pages, table_width, Slots, Positions, Ages,
    Partial, LogSums, scale, least_keys,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, VALUE: tl.constexpr,
    WINDOW: tl.constexpr, BLOCK_GROUP: tl.constexpr, BLOCK_KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """All the queries of one KV head, over one split of the sequence."""
    await_inputs(PDL)
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    slot, position = tl.load(Slots + row), tl.load(Positions + row)
    if tl.load(Ages + row) < 0:
        return
    members, dims = tl.arange(0, BLOCK_GROUP), tl.arange(0, VALUE)
    heads, live = (row * KV_HEADS + kv_head) * GROUP + members, members < GROUP
    parts = heads * tl.num_programs(2) + split
    start = _window_start(position, WINDOW, BLOCK_KEYS)
    share = tl.maximum(tl.cdiv(position + 1 - start, tl.num_programs(2)), least_keys)
    share = tl.cdiv(share, BLOCK_KEYS) * BLOCK_KEYS
    start += split * share
    if start > position:
        tl.store(LogSums + parts, -float("inf"), live)
        return
    q = _queries(Queries, Latent, heads[:, None], live[:, None], SIZE, VALUE)
    head_row, pages = kv_head * page_count * PAGE, Pages + slot * table_width
    out, highest, total = _attend(
        _no_keys_yet(BLOCK_GROUP, VALUE), q, position, Keys, Values, head_row, pages,
        start, tl.minimum(start + share, position + 1), scale, BLOCK_KEYS, True, WINDOW,
    )  # fmt: skip
    tl.store(Partial + parts[:, None] * VALUE + dims, out / total[:, None], live[:, None])
    tl.store(LogSums + parts, highest + tl.log2(total), live)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    Partial, LogSums, Ages, Sinks, Gates, Out, Fp8, splits,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, VALUE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    row, head, split = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_SPLITS)
    parts, live = (row * KV_HEADS * GROUP + head) * splits + split, split < splits
    log_sums = tl.load(LogSums + parts, live, -float("inf"))
    used = log_sums[:, None] > -float("inf")
    partial = tl.load(Partial + parts[:, None] * VALUE + tl.arange(0, VALUE), used, 0.0)
    shares = tl.exp2(log_sums - tl.max(log_sums))
    total = tl.sum(shares)
    if Sinks is not None:
        total += tl.exp2(tl.load(Sinks + head) * _LOG2_E - tl.max(log_sums))
    out = tl.sum(partial * shares[:, None], 0, keep_dims=True) / total
    _store_gated(Out, Fp8, Gates, out, row, head, tl.load(Ages + row) >= 0, KV_HEADS, GROUP, VALUE)


@triton.jit(do_not_specialize=["page_count", "table_width"])
def _prefill(
    Queries, Latent, Keys, Values, page_count, Pages, table_width, KeyPages, ValuePages,
    Chunks, Sinks, Gates, Out, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, VALUE: tl.constexpr,
    WINDOW: tl.constexpr, TOKENS: tl.constexpr, BLOCK_GROUP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A few tokens of one chunk, with all the queries of one KV head."""
    await_inputs(PDL)
    kv_head, skipped = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * TOKENS
    chunk = Chunks + 4 * (tl.num_programs(1) - 1 - tl.program_id(1))  # the longest go first
    slot, row = tl.load(chunk), tl.load(chunk + 1).to(tl.int64) + skipped
    length, position = tl.load(chunk + 2) - skipped, tl.load(chunk + 3) + skipped
    if length <= 0:
        return
    tile = tl.arange(0, TOKENS * BLOCK_GROUP)[:, None]
    tokens, members = tile // BLOCK_GROUP, tile % BLOCK_GROUP
    heads, live = kv_head * GROUP + members, (tokens < length) & (members < GROUP)
    q = _queries(Queries, Latent, (row + tokens) * KV_HEADS * GROUP + heads, live, SIZE, VALUE)

    head_row, pages = kv_head * page_count * PAGE, Pages + slot * table_width
    past, end = position // PAGE * PAGE, position + tl.minimum(length, TOKENS)
    positions, start = position + tokens, _window_start(position, WINDOW, PAGE)
    state = _no_keys_yet(TOKENS * BLOCK_GROUP, VALUE)
    state = _attend(
        state, q, positions, KeyPages, ValuePages, head_row, pages,
        start, past, scale, PAGE, False, WINDOW,
    )  # fmt: skip
    out, highest, total = _attend(
        state, q, positions, Keys, Values, head_row, pages, past, end, scale, PAGE, True, WINDOW
    )
    total = total[:, None]
    if Sinks is not None:
        total += tl.exp2(tl.load(Sinks + heads, live, 0.0) * _LOG2_E - highest[:, None])
    out /= total
    _store_gated(Out, None, Gates, out, row + tokens, heads, live, KV_HEADS, GROUP, VALUE)
