"""The angles by which queries and keys are turned."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from bringup.runtime.architecture import AttentionSpec, LatentSpec, Yarn

Rotated = AttentionSpec | LatentSpec


@lru_cache(maxsize=2)
def rotary_table(spec: Rotated, length: int, device: torch.device) -> Tensor:
    """[length, 2, pairs] cosines and sines. Angles are in fp32, as they were in training."""
    frequencies = 1 / spec.rope_theta ** (torch.arange(0, spec.rotary_size, 2) / spec.rotary_size)
    magnitude = 1.0
    if yarn := spec.yarn:
        frequencies = frequencies.lerp(frequencies / yarn.factor, _slowed(spec, yarn))
        magnitude = yarn.magnitude
    angles = torch.arange(length)[:, None] * frequencies
    return torch.stack((angles.cos(), angles.sin()), dim=1).mul_(magnitude).to(device)


def _slowed(spec: Rotated, yarn: Yarn) -> Tensor:
    """[pairs] from 0 for those that turn often in the original length, to 1 for the slowest."""
    pairs = spec.rotary_size // 2
    first, last = (
        pairs * math.log(yarn.original_length / (math.tau * turns), spec.rope_theta)
        for turns in yarn.turns
    )
    if yarn.whole_pairs:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, spec.rotary_size - 1)
    return ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
