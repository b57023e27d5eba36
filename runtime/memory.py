"""How much room a model's weights take. Imports no torch."""

import math
from collections.abc import Callable, Mapping

from bringup.runtime.architecture import Architecture, Weight
from bringup.runtime.checkpoint.layouts import FP8_BLOCK, LAYOUTS, as_written, format_of


def weight_bytes(
    architecture: Architecture,
    formats: Mapping[str, str],
    slots_per_rank: int,
    device: str,
    dtype: str,
) -> int:
    """On one rank. On CPU, and in float32, quantised weights are held dequantised."""
    if device != "cpu" and dtype != "float32":
        return _total(architecture, slots_per_rank, lambda weight: _held(weight, formats))
    item = 4 if dtype == "float32" else 2
    return _total(architecture, slots_per_rank, lambda weight: math.prod(weight.shape) * item)


def checkpoint_bytes(architecture: Architecture, formats: Mapping[str, str]) -> int:
    """Of the text model on disk. Vision and MTP tensors, where there are any, come on top."""
    return _total(architecture, architecture.moe.experts, lambda weight: _stored(weight, formats))


def expert_bytes(architecture: Architecture, formats: Mapping[str, str]) -> int:
    """Of one routed expert on disk."""
    mlp = architecture.moe.expert(architecture.layer_name(0), architecture.hidden_size, 0)
    return sum(_stored(weight, formats) for weight in mlp)


def _total(architecture: Architecture, experts: int, size: Callable[[Weight], int]) -> int:
    return sum(
        size(weight) * (experts if weight.kind == "expert" else 1)
        for weight in architecture.weights(experts=[0])
    )


def _stored(weight: Weight, formats: Mapping[str, str]) -> int:
    return as_written(weight.name, weight.shape, format_of(weight, formats)).size


def _held(weight: Weight, formats: Mapping[str, str]) -> int:
    format = "bf16" if weight.absorbed else LAYOUTS[format_of(weight, formats)].held_as
    shape = weight.shape
    if weight.kind == "expert":  # padded to whole tiles
        shape = tuple(size + -size % FP8_BLOCK[0] for size in shape)
    # The GEMM holds MXFP4 as it does NVFP4, with a scale for each 16 weights.
    return as_written(weight.name, shape, format.replace("mxfp4", "nvfp4")).size
