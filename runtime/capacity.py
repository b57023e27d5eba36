"""Sizing a rank's caches to the memory that its weights have left. Imports no torch."""

from bringup.errors import InputError
from bringup.kernels.sizes import JOURNAL, PAGE
from bringup.runtime.architecture import AttentionSpec, DeltaNetSpec, LatentSpec
from bringup.runtime.cache import Capacity
from bringup.runtime.config import EngineConfig


def fit_capacity(config: EngineConfig, free: int) -> Capacity:
    """`free` is the device's, once every rank on it has loaded."""
    slot_bytes, page_bytes = cache_bytes(config)
    if config.device == "cpu":
        budget = free // 2 // config.ranks_per_node
    else:
        budget = int(0.92 * free) // (config.ranks if config.share_gpu else 1) - step_bytes(config)
    # Recurrent state may take half, so that the sequences it is for have room to grow.
    slots = min(config.max_sequences, config.max_step_tokens, budget // 2 // max(slot_bytes, 1))
    pages = (budget - slots * slot_bytes) // max(page_bytes, 1)
    if min(slots, pages) < 1:
        raise InputError("the weights leave no memory for the caches; use more ranks, or quantise")
    if config.cache_tokens is None:
        longest = min(config.max_length, config.model.architecture.max_length)
        return Capacity(slots, min(pages, slots * (longest // PAGE + 2)))
    if config.cache_tokens > pages * PAGE:
        raise InputError(f"cache_tokens is {config.cache_tokens}, but only {pages * PAGE} fit")
    return Capacity(slots, -(-config.cache_tokens // PAGE))


def cache_bytes(config: EngineConfig) -> tuple[int, int]:
    """Of one sequence's recurrent state, and of one KV page, over all layers."""
    item, slot, page = _item_bytes(config), 0, 0
    for spec in config.model.architecture.mixers:
        match spec:
            case AttentionSpec(kv_heads=heads, head_size=size):
                page += 2 * heads * PAGE * size * item
            case LatentSpec(cached_sizes=sizes):
                page += PAGE * sum(sizes) * item
            case DeltaNetSpec(value_heads=heads, head_size=size):
                journal = JOURNAL * (size * (item + 4) + 4)
                slot += spec.conv_width * spec.channels * item + heads * (4 * size * size + journal)
    return slot, page


def step_bytes(config: EngineConfig) -> int:
    """A step's largest tensors are the experts' outputs, and a dozen more of the hidden size."""
    sizes = config.model.architecture
    row = (config.ranks * sizes.moe.top_k + 12) * sizes.hidden_size
    for spec in set(sizes.mixers):
        if isinstance(spec, LatentSpec):  # or these queries and results
            row = max(row, 2 * spec.heads * sum(spec.cached_sizes))
    return 2 * config.max_step_tokens * row * _item_bytes(config)


def _item_bytes(config: EngineConfig) -> int:
    return 4 if config.dtype == "float32" else 2
