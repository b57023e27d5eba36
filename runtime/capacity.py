"""Sizing a rank's caches to the memory that its weights have left."""

import psutil
import torch

from bringup.errors import InputError
from bringup.kernels.batch import PAGE
from bringup.runtime.cache import Capacity
from bringup.runtime.config import EngineConfig
from bringup.runtime.model import Model


def fit_capacity(model: Model, config: EngineConfig, max_length: int) -> Capacity:
    slot_bytes, page_bytes = (
        sum(
            tensor.nbytes for cache in model.allocate(one, torch.device("meta")) for tensor in cache
        )
        for one in (Capacity(1, 0), Capacity(0, 1))
    )
    budget = _budget(model, config)
    # Recurrent state may take half, so that the sequences it is for have room to grow.
    slots = min(config.max_sequences, config.max_step_tokens, budget // 2 // max(slot_bytes, 1))
    pages = (budget - slots * slot_bytes) // max(page_bytes, 1)
    if min(slots, pages) < 1:
        raise InputError("the weights leave no memory for the caches; use more ranks, or quantise")
    if config.cache_tokens is None:
        return Capacity(slots, min(pages, slots * (max_length // PAGE + 2)))
    if config.cache_tokens > pages * PAGE:
        raise InputError(f"cache_tokens is {config.cache_tokens}, but only {pages * PAGE} fit")
    return Capacity(slots, -(-config.cache_tokens // PAGE))


def _budget(model: Model, config: EngineConfig) -> int:
    if model.device.type == "cpu":
        return psutil.virtual_memory().available // 2 // config.ranks
    free, _ = torch.cuda.mem_get_info()
    free //= config.ranks if config.share_gpu else 1
    # A step's largest tensors are the experts' outputs, and a dozen more of the hidden size.
    sizes = model.architecture
    step = config.max_step_tokens * (config.ranks * sizes.moe.top_k + 12) * sizes.hidden_size
    return int(0.92 * free) - 2 * step * model.embedding.table.itemsize
