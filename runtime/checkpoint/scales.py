"""The part of the audit that reads values: every scale of a checkpoint. Imports no torch."""

import logging
from pathlib import Path

from bringup.errors import InputError
from bringup.runtime.architecture import Architecture
from bringup.runtime.checkpoint.files import locate_all, read_tensors
from bringup.runtime.checkpoint.layouts import INPUT_SCALE, LAYOUTS
from bringup.runtime.checkpoint.shards import Stored

# Read as unsigned, the bits of a finite positive scale lie between 0 and these.
_NOT_FINITE = {"F32": 0x7F800000, "BF16": 0x7F80, "F16": 0x7C00, "F8_E4M3": 0x7F, "U8": 0xFF}
_SOME_ZEROS = "partly zero"  # as some encoders leave a block of negligible weights


def audit_scales(folder: Path, architecture: Architecture) -> None:
    """Refuses a scale that would spoil its weight, and warns of those that may be meant."""
    zero_blocks, uncalibrated = [], []
    for weight, stored in locate_all(read_tensors(folder, architecture), architecture.weights()):
        scales = dict(zip(LAYOUTS[stored.format].parts[1:], stored.parts[1:], strict=False))
        input_scale = scales.pop(INPUT_SCALE, None)
        if stored.format == "nvfp4" and (input_scale is None or _fault(input_scale)):
            uncalibrated.append(weight.name)
        for scale in scales.values():
            if (fault := _fault(scale)) == _SOME_ZEROS:
                zero_blocks.append(scale.name)
            elif fault:
                raise InputError(f"{scale.file}: the scale {scale.name} is {fault}")
    _warn(zero_blocks, "a zero for some blocks, whose weights read as zero")
    _warn(uncalibrated, "no usable input scale, which engine.activations=stored needs")


def _fault(scale: Stored) -> str | None:
    bits = scale.mapped()
    if bits.max() >= _NOT_FINITE[scale.dtype]:
        return "NaN, infinite or negative"
    if scale.dtype == "U8" or bits.all():  # E8M0 has no zero
        return None
    return _SOME_ZEROS if bits.any() else "zero"


def _warn(names: list[str], problem: str) -> None:
    if names:
        more = f" (so do {len(names) - 1:,} more)" if len(names) > 1 else ""
        logging.getLogger(__name__).warning(f"warning: {names[0]} has {problem}{more}")
