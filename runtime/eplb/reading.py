"""What reading a load file and a placement file have in common."""

from pathlib import Path
from typing import Any

import numpy as np

from bringup.errors import InputError
from bringup.runtime.documents import read_json

TORCH_SUFFIXES = (".pt", ".pth")


def read_sglang(path: Path) -> dict[str, Any]:
    """SGLang keeps the same dictionaries as JSON or with torch. Tensors come back as arrays."""
    if path.suffix.lower() not in TORCH_SUFFIXES:
        return read_json(path)
    import torch

    try:
        document = torch.load(path, map_location="cpu", weights_only=True)
        return {k: v.numpy() if torch.is_tensor(v) else v for k, v in document.items()}
    except Exception as error:  # a damaged pickle can raise anything
        raise unreadable(path, error, "a dictionary of plain tensors saved by torch") from None


def unreadable(path: Path, error: Exception, expected: str) -> InputError:
    if isinstance(error, OSError) and error.strerror:
        return InputError(f"cannot read {path}: {error.strerror}")
    return InputError(f"{path} is not {expected} ({type(error).__name__})")


def length(value: object) -> int:
    is_sequence = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return len(value) if is_sequence else 0  # type: ignore[arg-type]


def in_layer_order(rows: dict[Any, Any], layers: range, where: object) -> dict[int, Any]:
    """The rows of the layers that have experts. The file may also have the dense ones before."""
    total = layers.stop
    for layer in layers:
        if layer not in rows:
            raise InputError(f"{where} lacks layer {layer}; the model has {total} layers")
    for layer in rows:
        if layer not in range(total):
            raise InputError(f"{where} has a layer {layer!r}; the model has only {total} layers")
    return {layer: rows[layer] for layer in layers}


def numbers(row: Any, below: int, where: str, meaning: str) -> np.ndarray:
    """A list or array as floats, each from 0 up to `below`."""
    if not (isinstance(row, np.ndarray) and row.ndim == 1 and row.dtype.kind in "iuf"):
        for value in row:
            if type(value) not in (int, float) or not 0 <= value < below:
                raise InputError(f"{where} has {value!r} for {meaning}")
    values = np.asarray(row, float)
    if not (valid := (values >= 0) & (values < below)).all():
        raise InputError(f"{where} has {row[valid.argmin()]} for {meaning}")
    return values
