"""Safetensors files as byte ranges. Imports no torch.

The safetensors library maps whole files and writes from memory. With the offsets in hand, a piece
of a tensor of any size is read or written in place.
"""

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from bringup.errors import InputError
from bringup.runtime.documents import read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
LARGEST_HEADER = 100_000_000  # the format's own limit
ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64"), 8),
}


class Stored(NamedTuple):
    """A tensor, or a piece of one, in a file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: Path = Path()
    start: int = 0
    strides: tuple[int, ...] = ()  # in bytes, if it is not one run of them

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def rows(self, first: int, count: int, step: int = 1) -> "Stored":
        """`tensor[first::step][:count]`"""
        name, dtype, (rows, *rest), file, start, strides = self
        row = strides[0] if strides else math.prod(rest) * ITEM_BYTES[dtype]
        if step > 1:
            strides = (row * step, *self._all_strides()[1:])
        shape = (min(count, -((first - rows) // step)), *rest)
        return Stored(name, dtype, shape, file, start + first * row, strides)

    def at(self, index: int) -> "Stored":
        """`tensor[index]`"""
        return self.rows(index, 1)._replace(shape=self.shape[1:], strides=self.strides[1:])

    def transposed(self) -> "Stored":
        """`tensor.mT`"""
        shape, strides = (each[:-2] + each[:-3:-1] for each in (self.shape, self._all_strides()))
        return self._replace(shape=shape, strides=strides)

    def mapped(self, mode: Literal["r", "r+"] = "r") -> np.ndarray:
        """Its elements in the file itself, as unsigned integers."""
        item, strides = ITEM_BYTES[self.dtype], self._all_strides()
        span = item + sum((n - 1) * stride for n, stride in zip(self.shape, strides, strict=True))
        memory = np.memmap(self.file, np.uint8, mode, self.start, span)
        return np.ndarray(self.shape, f"<u{item}", memory, strides=strides)

    def _all_strides(self) -> tuple[int, ...]:
        after = (math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        return self.strides or tuple(count * ITEM_BYTES[self.dtype] for count in after)


def shard_files(folder: Path) -> list[Path]:
    """The files that transformers would load. Other safetensors files are not the model's."""
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        raise InputError(f"{folder} has neither {SINGLE} nor {INDEX}")
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise InputError(f"{folder / INDEX} has no weight_map from tensor names to file names")
    return [folder / file for file in sorted(set(files.values()))]


def read_header(file: Path) -> list[Stored]:
    try:
        with file.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            lead = stream.read(8)
            length = int.from_bytes(lead, "little")
            if lead == b"version ":
                raise InputError(f"{file} is a Git LFS pointer: run `git lfs pull`")
            if 8 + length > min(size, LARGEST_HEADER):
                raise InputError(f"{file} is truncated, or not a safetensors file")
            header = stream.read(length)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None

    tensors = []
    try:
        for name, entry in json.loads(header).items():
            if name == "__metadata__":
                continue
            if entry["dtype"] not in ITEM_BYTES:
                raise InputError(f"{file}: {name} has the unknown type {entry['dtype']}")
            start, end = entry["data_offsets"]
            tensor = Stored(name, entry["dtype"], tuple(entry["shape"]), file, 8 + length + start)
            if start < 0 or tensor.size != end - start:
                raise InputError(f"{file}: the bytes of {name} do not fit its shape")
            tensors.append(tensor)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{file} has a damaged header") from None
    needed = max((tensor.start + tensor.size for tensor in tensors), default=0)
    if size < needed:
        raise InputError(f"{file} is truncated: it has {size:,} of {needed:,} bytes")
    return tensors


def lay_out(file: Path, tensors: Iterable[Stored]) -> tuple[bytes, list[Stored]]:
    """The header of a file that holds these tensors, and the place of each in it."""
    # Widest type first, so that every tensor is aligned.
    ordered = sorted(tensors, key=lambda tensor: -ITEM_BYTES[tensor.dtype])
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = [], 0
    for tensor in ordered:
        start, end = end, end + tensor.size
        starts.append(start)
        entries[tensor.name] = {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "data_offsets": (start, end),
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, [
        tensor._replace(file=file, start=len(header) + start)
        for tensor, start in zip(ordered, starts, strict=True)
    ]
