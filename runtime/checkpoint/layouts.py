"""The tensors that hold a weight on disk, in each number format. Imports no torch."""

from collections.abc import Mapping
from typing import NamedTuple

from bringup.errors import InputError
from bringup.runtime.architecture import QUANTIZABLE, Weight
from bringup.runtime.checkpoint.shards import Stored

FLOATS = ("BF16", "F16", "F32")
FP8_BLOCK = (128, 128)


class Part(NamedTuple):
    suffix: str  # after the weight's name
    dtypes: tuple[str, ...]  # those that we read; we write the first
    block: tuple[int, int] = (1, 1)  # the rows and columns of weights that one element covers

    def shape(self, weight: tuple[int, ...]) -> tuple[int, ...]:
        if self.block == (1, 1):
            return weight
        *stack, rows, columns = weight
        return (*stack, -(-rows // self.block[0]), -(-columns // self.block[1]))


# Widest first. A format's parts are in the order of its class's fields in `kernels.formats`.
LAYOUTS = {
    "bf16": (Part("", FLOATS),),
    "fp8": (Part("", ("F8_E4M3",)), Part("_scale_inv", FLOATS, FP8_BLOCK)),
}


class StoredWeight(NamedTuple):
    format: str
    parts: tuple[Stored, ...]

    @property
    def dtypes(self) -> tuple[str, ...]:
        return tuple(part.dtype for part in self.parts)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def at(self, index: int) -> "StoredWeight":
        return StoredWeight(self.format, tuple(part.at(index) for part in self.parts))

    def rows(self, first: int, count: int) -> "StoredWeight":
        pieces = []
        for part, tensor in zip(LAYOUTS[self.format], self.parts, strict=True):
            block = part.block[0]
            if first % block:
                raise InputError(
                    f"{tensor.name}: gate and up meet at row {first}, inside a block of {block}"
                )
            pieces.append(tensor.rows(first // block, -(-count // block)))
        return StoredWeight(self.format, tuple(pieces))


def check_recipe(formats: Mapping[str, str]) -> None:
    for kind, format in formats.items():
        if kind not in QUANTIZABLE:
            raise InputError(f"quant.formats takes {' and '.join(QUANTIZABLE)}, not {kind!r}")
        if format not in LAYOUTS:
            raise InputError(f"quant.formats.{kind} is {format!r}; supported: {', '.join(LAYOUTS)}")


def as_written(
    name: str, shape: tuple[int, ...], format: str, dtypes: tuple[str, ...] | None = None
) -> StoredWeight:
    """The tensors that we would write, not yet in any file."""
    layout = LAYOUTS[format]
    typed = zip(layout, dtypes or [part.dtypes[0] for part in layout], strict=True)
    parts = (Stored(name + part.suffix, dtype, part.shape(shape)) for part, dtype in typed)
    return StoredWeight(format, tuple(parts))


def locate(tensors: Mapping[str, Stored], weight: Weight) -> StoredWeight:
    """Finds a weight in either expert layout. Its tensors alone decide its format."""
    fused = weight.fused
    if fused and weight.name not in tensors and fused.name in tensors:
        stack = _match(tensors, fused.name, fused.shape)
        return stack.at(fused.expert).rows(fused.first_row, weight.shape[0])
    return _match(tensors, weight.name, weight.shape)


def _match(tensors: Mapping[str, Stored], name: str, shape: tuple[int, ...]) -> StoredWeight:
    if name not in tensors:
        raise InputError(f"the checkpoint has no tensor {name}")
    dtype = tensors[name].dtype
    format = next((key for key, parts in LAYOUTS.items() if dtype in parts[0].dtypes), None)
    if format is None:
        raise InputError(f"{name} is {dtype}; supported formats: {', '.join(LAYOUTS)}")
    found = []
    for part in LAYOUTS[format]:
        tensor = tensors.get(name + part.suffix)
        if tensor is None:
            raise InputError(f"{name} is {dtype}, but its scale {name + part.suffix} is missing")
        if tensor.dtype not in part.dtypes:
            raise InputError(f"{tensor.name} is {tensor.dtype}, not {' or '.join(part.dtypes)}")
        if tensor.shape != part.shape(shape):
            raise InputError(
                f"{tensor.name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(part.shape(shape))}"
            )
        found.append(tensor)
    return StoredWeight(format, tuple(found))
