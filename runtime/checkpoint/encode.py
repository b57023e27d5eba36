"""Writes weights into their places in a shard, a few rows at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from bringup.errors import InputError
from bringup.kernels.formats import FORMATS, Fp8, Matrix, Nvfp4, fp8, nvfp4
from bringup.runtime.checkpoint.layouts import FP8_BLOCK, LAYOUTS
from bringup.runtime.checkpoint.plan import Move
from bringup.runtime.checkpoint.reader import read_matrix, read_scale, read_tensor
from bringup.runtime.checkpoint.shards import Stored

# Elements encoded at once: few enough for a processor's cache, or enough to hide a GPU's launches.
PIECE = {"cpu": 2**19, "cuda": 2**23}
COPY_BYTES = 2**23
TOP = {"nvfp4": nvfp4.LARGEST, "fp8_tensor": fp8.LARGEST}  # what a tensor scale maps a range to


class Loss(NamedTuple):
    """What conversion did to some weights."""

    weights: int = 0
    error: float = 0.0  # the sum of squares of the change
    source: float = 0.0  # and of the source
    worst: float = 0.0  # the largest relative error of one weight

    @property
    def relative(self) -> float:
        return math.sqrt(self.error / self.source) if self.source else 0.0

    def merge(self, other: "Loss") -> "Loss":
        sums = self.weights + other.weights, self.error + other.error, self.source + other.source
        return Loss(*sums, max(self.worst, other.worst))


@dataclass(frozen=True)
class Encoder:
    by_error: bool  # how NVFP4's block scales are chosen
    input_ranges: Mapping[str, float]  # by `Move.input`
    device: str

    def write(self, path: Path, moves: Sequence[Move]) -> list[Loss]:
        """Writes weights that engines fuse, and which must therefore share a tensor scale."""
        format = moves[0].target.format
        kept = [move.source.format == format for move in moves]
        scale = None
        if LAYOUTS[format].calibrated:
            stored = {float(_tensor_scale(move)) for move in moves} if all(kept) else set()
            if len(stored) == 1:
                scale = torch.tensor(stored.pop())
            else:
                scale = fp8.tensor_scale(self._largest(moves), TOP[format])
                kept = [False] * len(moves)

        losses = []
        with path.open("r+b") as file:
            for move, keep in zip(moves, kept, strict=True):
                if scale is not None:
                    largest = torch.tensor(self.input_ranges[move.input])
                    _write(scale, move.target.parts[-2], file)
                    _write(fp8.tensor_scale(largest, TOP[format]), move.target.parts[-1], file)
                if keep:
                    _copy(move, file)
                    losses.append(Loss())
                else:
                    losses.append(self._encode(move, scale, file))
        return losses

    def _pieces(self, move: Move) -> Iterator[tuple[int, Tensor]]:
        rows, columns = move.shape
        step = max(1, PIECE[self.device] // columns // FP8_BLOCK[0]) * FP8_BLOCK[0]
        for first in range(0, rows, step):
            piece = read_matrix(move.source.rows(first, step), self.device)
            yield first, piece.dequantize(torch.float32)

    def _largest(self, moves: Sequence[Move]) -> Tensor:
        maxima = []
        for move in moves:
            pieces = self._pieces(move)
            maxima.append(torch.stack([values.abs().amax() for _, values in pieces]).amax())
            _require_finite(move, float(maxima[-1]))  # or its neighbours would take the blame
        return torch.stack(maxima).amax()

    def _encode(self, move: Move, scale: Tensor | None, file: BinaryIO) -> Loss:
        error = norm = 0.0
        for first, values in self._pieces(move):
            matrix = self._quantize(values, move.target.format, scale)
            targets = move.target.rows(first, len(values)).parts
            for tensor, target in zip(vars(matrix).values(), targets, strict=False):
                if target.shape:
                    _write(tensor, target, file)
            error += float((matrix.dequantize(torch.float32) - values).norm()) ** 2
            norm += float(values.norm()) ** 2
        _require_finite(move, norm)
        loss = Loss(1, error, norm)
        return loss._replace(worst=loss.relative)

    def _quantize(self, values: Tensor, format: str, scale: Tensor | None) -> Matrix:
        if scale is None:
            return FORMATS[format].quantize(values)
        if format == "nvfp4":
            return Nvfp4.quantize(values, scale, self.by_error)
        return Fp8.with_one_scale(fp8.encode(values, scale), scale)


def _tensor_scale(move: Move) -> Tensor:
    return read_scale(move.source.parts[len(move.target.parts) - 2])


def _require_finite(move: Move, value: float) -> None:
    if not math.isfinite(value):
        raise InputError(f"{move.name} holds NaN or infinite values")


def _write(tensor: Tensor, target: Stored, file: BinaryIO) -> None:
    data = tensor.reshape(-1).view(torch.uint8).cpu().numpy()
    if target.strides:
        places = target._replace(file=Path(file.name)).mapped("r+")
        places[:] = data.view(places.dtype).reshape(target.shape)
    else:
        file.seek(target.start)
        file.write(data.data)


def _copy(move: Move, file: BinaryIO) -> None:
    layout = LAYOUTS[move.target.format].parts
    for part, source, target in zip(layout, move.source.parts, move.target.parts, strict=False):
        if source.strides or target.strides:  # one expert's, so never large
            _write(read_tensor(source), target, file)
        elif part.block:  # tensor scales are written apart
            flat = source._replace(dtype="U8", shape=(source.size,))
            file.seek(target.start)
            for first in range(0, source.size, COPY_BYTES):
                file.write(read_tensor(flat.rows(first, COPY_BYTES)).numpy().data)
