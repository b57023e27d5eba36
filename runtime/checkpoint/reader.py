"""Reads weights from a checkpoint, as they are stored."""

from pathlib import Path

import torch
from torch import Tensor

from bringup.errors import InputError
from bringup.kernels.formats import FORMATS, Bf16, Fp8, Matrix, fp8
from bringup.runtime.architecture import Weight
from bringup.runtime.checkpoint.files import read_config, read_tensors
from bringup.runtime.checkpoint.layouts import (
    INPUT_SCALE,
    LAYOUTS,
    RECIPROCAL,
    StoredWeight,
    locate,
)
from bringup.runtime.checkpoint.shards import Stored
from bringup.runtime.models import describe

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
}


class Checkpoint:
    def __init__(self, folder: Path, device: torch.device | str) -> None:
        self._tensors = read_tensors(folder, describe(read_config(folder)))
        self._device = device

    def tensor(self, weight: Weight) -> Tensor:
        """A weight of a kind that is never quantised."""
        stored = locate(self._tensors, weight)
        if stored.format != "bf16":
            raise InputError(f"{weight.name} is {stored.format}; a {weight.kind} cannot be")
        return read_tensor(stored.parts[0]).to(self._device)

    def matrix(self, weight: Weight) -> Matrix:
        return read_matrix(locate(self._tensors, weight), self._device)


def read_matrix(stored: StoredWeight, device: torch.device | str = "cpu") -> Matrix:
    parts = [read_tensor(part) if part.shape else read_scale(part) for part in stored.parts]
    last = LAYOUTS[stored.format].parts[len(parts) - 1]
    if last is INPUT_SCALE and not 0 < parts[-1] < torch.inf:  # left so for unrouted experts
        del parts[-1]
    parts = [part.to(device) for part in parts]
    match stored.format:
        case "fp8_tensor":
            return Fp8.with_one_scale(*parts)
        case "fp8_row":  # no kernel of ours takes a scale for each row
            return Bf16(fp8.widen(parts[0]) * parts[1])
    return FORMATS[stored.format](*parts)


def read_scale(stored: Stored) -> Tensor:
    """A whole tensor's scale, as an fp32 multiplier."""
    scale = read_tensor(stored).float()
    return scale.reciprocal() if stored.name.endswith(RECIPROCAL) else scale


def read_tensor(stored: Stored) -> Tensor:
    """Reads these bytes only, into memory of the tensor's own."""
    if stored.strides:
        return torch.from_numpy(stored.mapped().copy()).view(DTYPES[stored.dtype])
    data = torch.empty(stored.size, dtype=torch.uint8, device="cpu")
    with stored.file.open("rb") as file:
        file.seek(stored.start)
        if file.readinto(data.numpy().data) != stored.size:
            raise InputError(f"{stored.file} is truncated: it ends inside {stored.name}")
    return data.view(DTYPES[stored.dtype]).view(stored.shape)
