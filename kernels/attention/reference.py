import torch
import torch.nn.functional as F
from torch import Tensor

from bringup.kernels.attention import Heads, KvCache
from bringup.kernels.batch import Batch, runs
from bringup.kernels.linear import Rows
from bringup.kernels.norm.reference import rms_norm
from bringup.kernels.sizes import PAGE


def attention(
    qkv: Tensor, heads: Heads, cache: KvCache, batch: Batch, latent: Tensor | None = None
) -> Rows:
    """[rows, queries and gates + keys + values] to [rows, heads x value size].

    latent: [rows, heads, value size] more of each query, whose keys are the values themselves.
    """
    kv_heads, _, _, size = cache.keys.shape
    counts = heads.count * (1 + heads.gated), kv_heads
    qk, v = qkv.tensor_split([sum(counts) * size], dim=1)
    q, k = qk.unflatten(1, (-1, size)).split(counts, dim=1)
    v = v.unflatten(1, (kv_heads, -1))
    if heads.gated:
        q, gate = q[:, 0::2], q[:, 1::2]
    if heads.norms:
        q, k = rms_norm(q, heads.norms[0]), rms_norm(k, heads.norms[1])
    rotary = heads.rotary.index_select(0, batch.positions)
    q, k = (_rotate(x, rotary).to(qkv.dtype) for x in (q, k))

    live = batch.slots >= 0
    positions = batch.positions[live]
    places = batch.pages[batch.slots[live], positions // PAGE].long() * PAGE + positions % PAGE
    written = live.nonzero()[:, 0]
    for store, new in zip(cache, (k, v), strict=True):
        for head, held in enumerate(store.flatten(1, 2)):  # whole rows copy much faster
            held.index_copy_(0, places, new[:, head].index_select(0, written))

    out = q.new_zeros(*q.shape[:2], v.shape[2])
    if latent is not None:
        q = torch.cat((q, latent), dim=2)
    for slot, rows, position in runs(batch):
        length = position + rows.stop - rows.start
        first = max(position + 1 - heads.window, 0) if heads.window else 0
        held = batch.pages[slot, first // PAGE : -(-length // PAGE)]
        keys, values = (
            store.index_select(1, held).flatten(1, 2).narrow(1, first % PAGE, length - first)[None]
            for store in cache
        )
        if latent is not None:
            keys = torch.cat((keys, values), dim=3)
        plain = heads.sinks is None and heads.window is None
        out[rows] = (_attend if plain else _attend_masked)(q[rows], keys, values, heads)
    return Rows((out * gate.sigmoid() if heads.gated else out).flatten(1))


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """x: [rows, heads, head size]. rotary: [rows, 2, pairs]."""
    cos, sin = rotary[:, :1], rotary[:, 1:]
    pairs = rotary.shape[2]
    out = x.to(torch.float32, copy=True)
    first, second, _ = out.tensor_split((pairs, 2 * pairs), dim=2)
    turned = first * sin
    first.mul_(cos).addcmul_(second, sin, value=-1)
    second.mul_(cos).add_(turned)
    return out


def _attend(q: Tensor, keys: Tensor, values: Tensor, heads: Heads) -> Tensor:
    """q: [rows, heads, size], the last of the sequence. keys: [1, KV heads, length, size]."""
    rows, (_, kv_heads, length, size), scale = len(q), keys.shape, heads.scale
    if rows == 1:  # a KV head's queries go in as rows, so that its keys are read once
        grouped = q.view(1, kv_heads, -1, size)
        return F.scaled_dot_product_attention(grouped, keys, values, scale=scale).flatten(1, 2)
    whole = rows == length
    mask = None if whole else q.new_ones(rows, length, dtype=torch.bool).tril(length - rows)
    out = F.scaled_dot_product_attention(
        q.transpose(0, 1)[None], keys, values, mask, is_causal=whole, scale=scale, enable_gqa=True
    )
    return out[0].transpose(0, 1)


def _attend_masked(q: Tensor, keys: Tensor, values: Tensor, heads: Heads) -> Tensor:
    """The same, with a window or sinks."""
    (rows, _, size), length = q.shape, keys.shape[2]
    mask = q.new_ones(rows, length, dtype=torch.bool).tril(length - rows)
    if heads.window:
        mask = mask.triu(length - rows + 1 - heads.window)
    if heads.sinks is not None:
        # One more key, alone in a channel where queries hold their sink. Channels come in eights.
        q, mask = F.pad(q, (0, 8)), F.pad(mask, (0, 1), value=True)
        keys, values = (F.pad(each, (0, 8, 0, 1)) for each in (keys, values))
        q[:, :, size], keys[:, :, length, size] = heads.sinks / heads.scale, 1
    out = F.scaled_dot_product_attention(
        q.transpose(0, 1)[None], keys, values, mask, scale=heads.scale, enable_gqa=True
    )
    return out[0, :, :, :size].transpose(0, 1)
