import torch
import triton
import triton.language as tl
from torch import Tensor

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
_DECODE_PROGRAMS = 512  # sequences are split along their length until there are about this many
_MAX_SPLITS = tl.constexpr(64)
_PREFILL_TILE = 128  # tokens x query heads of one KV head
_LOG2_E = tl.constexpr(1.4426950408889634)


def attention(qkv: Tensor, heads: Heads, cache: KvCache, batch: Batch) -> Rows:
    rows, decodes = len(qkv), len(batch.ages)
    kv_heads, page_count, _, size = cache.keys.shape
    group = heads.count // kv_heads
    block_group = triton.next_power_of_2(group)
    sizes = {"KV_HEADS": kv_heads, "GROUP": group, "SIZE": size}
    paged = (*cache, page_count, batch.pages, batch.pages.stride(0))
    queries = qkv.new_empty(rows, heads.count * size)
    # The prefill kernel has no registers to spare for quantising.
    with_fp8 = heads.fp8_output and size % tiles.GROUP.value == 0 and not len(batch.chunks)
    out = empty_rows(rows, heads.count * size, qkv, with_fp8)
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
        GATED=heads.gated,
        PAIRS=heads.rotary.shape[2],
        BLOCK_GROUP=block_group,
        **sizes,
    )

    most = min(triton.cdiv(heads.window or 2**31, cache_sizes.PAGE), _MAX_SPLITS.value)
    splits = min(triton.cdiv(_DECODE_PROGRAMS, max(decodes, 1) * kv_heads), most)
    partial = qkv.new_empty(decodes, heads.count, splits, size, dtype=torch.float32)
    log_sums = partial.new_empty(decodes, heads.count, splits)
    launch(
        _decode,
        (decodes, kv_heads, splits),
        queries,
        *paged,
        batch.slots,
        batch.positions,
        batch.ages,
        partial,
        log_sums,
        scale,
        WINDOW=heads.window,
        BLOCK_GROUP=max(block_group, 16),
        BLOCK_KEYS=32 if size > 128 else 64,
        num_stages=4,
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
        BLOCK_SPLITS=4 if splits <= 4 else _MAX_SPLITS.value,
        **sizes,
    )

    tokens = min(max(_PREFILL_TILE // block_group, 1), layout.CHUNK)
    launch(
        _prefill,
        (layout.CHUNK // tokens * kv_heads, len(batch.chunks)),
        queries,
        *paged,
        batch.chunks,
        heads.sinks,
        gates,
        out.values,
        scale,
        WINDOW=heads.window,
        TOKENS=tokens,
        BLOCK_GROUP=block_group,
        num_warps=8,
        num_stages=2 if size > 128 else 3,
        **sizes,
    )
    return out


@triton.jit(do_not_specialize=["page_count", "table_width"])
def _prepare(
    Qkv, Queries, Keys, Values, page_count, Pages, table_width, Slots, Positions,
    Rotary, QNorm, KNorm, eps,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, GATED: tl.constexpr,
    PAIRS: tl.constexpr, BLOCK_GROUP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Normalises and rotates one row's queries and key, and caches its key and value."""
    await_inputs(PDL)
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot, position = tl.load(Slots + row), tl.load(Positions + row)
    if slot < 0:
        return
    page = tl.load(Pages + slot * table_width + position // PAGE)
    STRIDE: tl.constexpr = SIZE * (2 if GATED else 1)
    source = Qkv + row * KV_HEADS * (GROUP * STRIDE + 2 * SIZE)
    rotary, dims = Rotary + position * 2 * PAIRS, tl.arange(0, SIZE)[None, :]
    heads = kv_head * GROUP + tl.minimum(tl.arange(0, BLOCK_GROUP), GROUP - 1)[:, None]
    key = source + KV_HEADS * GROUP * STRIDE + kv_head * SIZE

    q = _rotated(source + heads * STRIDE, dims, QNorm, eps, rotary, PAIRS)
    k = _rotated(key, dims, KNorm, eps, rotary, PAIRS)
    v = tl.load(key + KV_HEADS * SIZE + dims)
    tl.store(Queries + (row * KV_HEADS * GROUP + heads) * SIZE + dims, q)
    at = ((kv_head.to(tl.int64) * page_count + page) * PAGE + position % PAGE) * SIZE + dims
    tl.store(Keys + at, k)
    tl.store(Values + at, v)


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
def _attend(
    state, q, positions, keys, values, pages, start, end, scale,
    BLOCK_KEYS: tl.constexpr, MASKED: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    """Online softmax in base 2 of queries [n, SIZE] over one head's keys from `start` to `end`."""
    out, highest, total = state
    SIZE: tl.constexpr = q.shape[1]
    offsets = tl.arange(0, BLOCK_KEYS)
    tile = offsets[:, None] * SIZE + tl.arange(0, SIZE)
    for first in range(start, end, BLOCK_KEYS):
        page = tl.load(pages + first // PAGE).to(tl.int64)
        at = (page * PAGE + first - first // PAGE * PAGE) * SIZE + tile
        if MASKED:  # what lies past the end was never written, and may be NaN
            live = (first + offsets < end)[:, None]
            k, v = tl.load(keys + at, live, 0.0), tl.load(values + at, live, 0.0)
        else:
            k, v = tl.load(keys + at), tl.load(values + at)
        scores = tl.dot(q, tl.trans(k)) * scale
        if MASKED:
            scores = tl.where(first + offsets <= positions, scores, -float("inf"))
        if WINDOW is not None:
            scores = tl.where(first + offsets > positions - WINDOW, scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        odds, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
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
def _no_keys_yet(q):
    lowest = tl.full((q.shape[0],), -1e30, tl.float32)
    return tl.zeros(q.shape, tl.float32), lowest, tl.zeros((q.shape[0],), tl.float32)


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


@triton.jit(do_not_specialize=["page_count", "table_width"])
def _decode(
    Queries, Keys, Values, page_count, Pages, table_width, Slots, Positions, Ages,
    Partial, LogSums, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr,
    BLOCK_GROUP: tl.constexpr, BLOCK_KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """All the queries of one KV head, over one split of the sequence."""
    await_inputs(PDL)
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    slot, position = tl.load(Slots + row), tl.load(Positions + row)
    if tl.load(Ages + row) < 0:
        return
    members, dims = tl.arange(0, BLOCK_GROUP), tl.arange(0, SIZE)
    heads, live = (row * KV_HEADS + kv_head) * GROUP + members, members < GROUP
    q = tl.load(Queries + heads[:, None] * SIZE + dims, live[:, None], 0.0)
    start = _window_start(position, WINDOW, BLOCK_KEYS)
    share = tl.cdiv(position + 1 - start, tl.num_programs(2) * BLOCK_KEYS) * BLOCK_KEYS
    start += split * share
    store = kv_head.to(tl.int64) * page_count * PAGE * SIZE
    out, highest, total = _attend(
        _no_keys_yet(q), q, position, Keys + store, Values + store, Pages + slot * table_width,
        start, tl.minimum(start + share, position + 1), scale, BLOCK_KEYS, True, WINDOW,
    )  # fmt: skip
    total = tl.maximum(total, 1.0)  # only a split with no keys has less
    parts = heads * tl.num_programs(2) + split
    tl.store(Partial + parts[:, None] * SIZE + dims, out / total[:, None], live[:, None])
    tl.store(LogSums + parts, highest + tl.log2(total), live)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    Partial, LogSums, Ages, Sinks, Gates, Out, Fp8, splits,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    row, head, split = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_SPLITS)
    parts, live = (row * KV_HEADS * GROUP + head) * splits + split, split < splits
    log_sums = tl.load(LogSums + parts, live, -float("inf"))
    partial = tl.load(Partial + parts[:, None] * SIZE + tl.arange(0, SIZE), live[:, None], 0.0)
    shares = tl.exp2(log_sums - tl.max(log_sums))
    total = tl.sum(shares)
    if Sinks is not None:
        total += tl.exp2(tl.load(Sinks + head) * _LOG2_E - tl.max(log_sums))
    out = tl.sum(partial * shares[:, None], 0, keep_dims=True) / total
    _store_gated(Out, Fp8, Gates, out, row, head, tl.load(Ages + row) >= 0, KV_HEADS, GROUP, SIZE)


@triton.jit(do_not_specialize=["page_count", "table_width"])
def _prefill(
    Queries, Keys, Values, page_count, Pages, table_width, Chunks, Sinks, Gates, Out, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK_GROUP: tl.constexpr, PDL: tl.constexpr,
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
    at = ((row + tokens) * KV_HEADS * GROUP + heads) * SIZE + tl.arange(0, SIZE)
    q = tl.load(Queries + at, live, 0.0)

    store = kv_head.to(tl.int64) * page_count * PAGE * SIZE
    keys, values, pages = Keys + store, Values + store, Pages + slot * table_width
    past, end = position // PAGE * PAGE, position + tl.minimum(length, TOKENS)
    positions, start = position + tokens, _window_start(position, WINDOW, PAGE)
    state = _attend(
        _no_keys_yet(q), q, positions, keys, values, pages, start, past, scale, PAGE, False, WINDOW
    )
    out, highest, total = _attend(
        state, q, positions, keys, values, pages, past, end, scale, PAGE, True, WINDOW
    )
    total = total[:, None]
    if Sinks is not None:
        total += tl.exp2(tl.load(Sinks + heads, live, 0.0) * _LOG2_E - highest[:, None])
    out /= total
    _store_gated(Out, None, Gates, out, row + tokens, heads, live, KV_HEADS, GROUP, SIZE)
