"""The reference ops, with activations rounded by a checkpoint's input scales.

Blackwell engines multiply NVFP4 by NVFP4, and per-tensor FP8 by FP8 with a fixed scale. These ops
lose what those engines lose, slowly, so that a checkpoint can be scored as it will be served.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from bringup.errors import InputError
from bringup.kernels.formats import Fp8, Matrix, Nvfp4, fp8
from bringup.kernels.linear import Packed, Rows, reference
from bringup.kernels.ops import references_with


def pack(parts: Sequence[Matrix], dtype: torch.dtype) -> Packed:
    packed = reference.pack(parts, dtype)
    if any(isinstance(part, Nvfp4) and part.input_scale is None for part in parts):
        raise InputError(
            "engine.activations=stored needs an input scale for every NVFP4 weight, and this "
            "checkpoint lacks one. quant=nvfp4 calibrates them"
        )
    scales = [p.input_scale for p in parts if isinstance(p, Fp8 | Nvfp4)]
    calibrated = [scale for scale in scales if scale is not None]
    if len(calibrated) < len(parts):
        return packed
    scale = torch.stack(calibrated).amax()  # as engines do for the matrices that they fuse
    return packed._replace(fp8_input=False, stored_scale=(parts[0].name, scale))


def linear(x: Rows, weight: Packed) -> Tensor:
    if weight.stored_scale:
        x = Rows(_rounded(x.values, *weight.stored_scale))
    return reference.linear(x, weight)


def _rounded(x: Tensor, format: str, scale: Tensor) -> Tensor:
    if format == "nvfp4":
        return Nvfp4.quantize(x, scale).dequantize(x.dtype)
    return fp8.widen(fp8.encode(x, scale)).mul_(scale).to(x.dtype)


STORED_SCALES = references_with(pack, linear)
