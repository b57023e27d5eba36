"""The bytes that steps cannot avoid reading, by the kernel that reads them on a GPU."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bringup.kernels.delta_net import DeltaState
from bringup.kernels.experts import Experts
from bringup.kernels.linear import Packed
from bringup.kernels.sizes import JOURNAL, PAGE
from bringup.runtime.cache import Capacity
from bringup.runtime.layers.moe import Dense
from bringup.runtime.model import Model

LIBRARY_GEMMS = "cuBLAS"


class Step(NamedTuple):
    contexts: list[int]  # the length of each sequence that decodes
    active_slots: int  # summed over the layers


def bytes_read(model: Model, steps: Sequence[Step]) -> Counter[str]:
    """Weights, the KV cache and recurrent state, over all the steps. Activations are left out."""
    read: Counter[str] = Counter()
    contexts = [length for step in steps for length in step.contexts]

    def project(weight: Packed) -> None:
        read["_linear" if weight.scales else LIBRARY_GEMMS] += len(steps) * _size(weight)

    def expand(experts: Experts, share: float) -> None:
        for kernel, matrices in zip(("_gate_up", "_down"), experts.matrices, strict=True):
            read[kernel] += round(share * sum(map(_size, matrices)))

    project(model.head)
    caches = model.allocate(Capacity(slots=1, pages=1), torch.device("meta"))
    for block, cache in zip(model.blocks, caches, strict=True):
        for held in vars(block.mixer).values():
            if isinstance(held, Packed):
                project(held)
            elif isinstance(held, Tensor):
                project(Packed(held, (), False))
        if isinstance(cache, DeltaState):  # which is also written, once for each journal
            read["_advance"] += len(contexts) * cache.matrix.nbytes * (JOURNAL + 1) // JOURNAL
        else:
            window = block.mixer.heads.window
            tokens = sum(min(length, window or length) for length in contexts)
            read["_decode"] += tokens * sum(each.nbytes for each in cache) // PAGE
        if isinstance(block.moe, Dense):
            expand(block.moe.experts, len(steps))
    active = sum(step.active_slots for step in steps) / len(model.moes)
    for moe in model.moes:
        read["_logits"] += len(steps) * moe.router.weight.nbytes
        expand(moe.experts, active / model.slots)
        if moe.shared:
            expand(moe.shared, len(steps))
    return read


def _size(weight: Packed) -> int:
    return sum(tensor.nbytes for tensor in (weight.values, *weight.scales))
