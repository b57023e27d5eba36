"""The tensors that hold a weight on disk, in each number format. Imports no torch."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from bringup.errors import InputError
from bringup.runtime.architecture import QUANTIZABLE, Architecture, Weight
from bringup.runtime.checkpoint.shards import Stored

FLOATS = ("BF16", "F16", "F32")
FP8_BLOCK = (128, 128)
ROW = (1, 2**62)  # a block as wide as any matrix
RECIPROCAL = "_global_scale"  # compressed-tensors stores the scales of this name as divisors
BLOCKS = "_blocks"  # gpt-oss stores the codes of this name as [..., K / 32, 16]


class Part(NamedTuple):
    """Of the names and types that we read, we write the first."""

    names: tuple[str, ...]  # of the weight's name, and its module's
    dtypes: tuple[str, ...]
    block: tuple[int, int] | None = (1, 1)  # the weights that an element covers; None is all

    def name(self, weight: str, choice: int = 0) -> str:
        return self.names[choice].format(weight=weight, module=module_of(weight))

    def shape(self, weight: tuple[int, ...]) -> tuple[int, ...]:
        if self.block is None:
            return ()
        if self.block == (1, 1):
            return weight
        *stack, rows, columns = weight
        return (*stack, -(-rows // self.block[0]), -(-columns // self.block[1]))


class Layout(NamedTuple):
    held_as: str  # the class in `kernels.formats` that it is read into
    parts: tuple[Part, ...]
    columns: int = 1  # a row's length must be a multiple of this

    @property
    def calibrated(self) -> bool:
        """It ends in one scale for the weight and one for its input. Files may lack the last."""
        return self.parts[-1] is INPUT_SCALE


SCALE = ("{weight}_scale",)
FP8_CODES = Part(("{weight}",), ("F8_E4M3",))
INPUT_SCALE = Part(("{module}.input_scale", "{module}.input_global_scale"), FLOATS[::-1], None)
LAYOUTS = {
    "bf16": Layout("bf16", (Part(("{weight}",), FLOATS),)),
    "fp8": Layout("fp8", (FP8_CODES, Part(("{weight}_scale_inv", *SCALE), FLOATS, FP8_BLOCK))),
    "fp8_tensor": Layout("fp8", (FP8_CODES, Part(SCALE, FLOATS[::-1], None), INPUT_SCALE)),
    "fp8_row": Layout("bf16", (FP8_CODES, Part(SCALE, FLOATS, ROW))),
    "nvfp4": Layout(
        "nvfp4",
        (
            Part(("{weight}", "{weight}_packed"), ("U8",), (1, 2)),
            Part(SCALE, ("F8_E4M3",), (1, 16)),
            Part(("{weight}_scale_2", "{weight}_global_scale"), FLOATS[::-1], None),
            INPUT_SCALE,
        ),
        columns=16,
    ),
    "mxfp4": Layout(
        "mxfp4",
        (
            Part(("{weight}_packed", "{weight}" + BLOCKS), ("U8",), (1, 2)),
            Part((*SCALE, "{weight}_scales"), ("U8",), (1, 32)),
        ),
        columns=32,
    ),
}
WRITABLE = ("bf16", "fp8", "fp8_tensor", "nvfp4", "mxfp4")


class StoredWeight(NamedTuple):
    format: str  # a key of LAYOUTS
    parts: tuple[Stored, ...]

    @property
    def dtypes(self) -> tuple[str, ...]:
        return tuple(part.dtype for part in self.parts)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def at(self, index: int) -> "StoredWeight":
        pieces = (part.at(index) if part.shape else part for part in self.parts)
        return StoredWeight(self.format, tuple(pieces))

    def rows(self, first: int, count: int, step: int = 1) -> "StoredWeight":
        pieces = []
        for part, tensor in zip(LAYOUTS[self.format].parts, self.parts, strict=False):
            if part.block is None:
                pieces.append(tensor)
                continue
            block = part.block[0]
            if first % block:
                raise InputError(
                    f"{tensor.name}: gate and up meet at row {first}, inside a block of {block}"
                )
            pieces.append(tensor.rows(first // block, -(-count // block), step))
        return StoredWeight(self.format, tuple(pieces))


def module_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def check_recipe(formats: Mapping[str, str]) -> None:
    for kind, format in formats.items():
        if kind not in QUANTIZABLE:
            raise InputError(f"quant.formats takes {' and '.join(QUANTIZABLE)}, not {kind!r}")
        if format not in WRITABLE:
            raise InputError(
                f"quant.formats.{kind} is {format!r}; supported: {', '.join(WRITABLE)}"
            )


def check_family(architecture: Architecture, formats: Mapping[str, str]) -> None:
    if architecture.moe.names.interleaved:
        for kind, format in formats.items():
            if format != "bf16" and (kind, format) != ("expert", "mxfp4"):
                raise InputError(
                    f"{architecture.family} has no layout for {kind}s in {format}; "
                    "use quant=mxfp4 or quant=bf16"
                )


def format_of(weight: Weight, formats: Mapping[str, str]) -> str:
    """`formats` is by kind. A weight whose input is never seen cannot have an input scale."""
    format = formats.get(weight.kind, "bf16")
    return "bf16" if weight.absorbed and LAYOUTS[format].calibrated else format


def as_written(
    name: str, shape: tuple[int, ...], format: str, dtypes: tuple[str, ...] | None = None
) -> StoredWeight:
    """The tensors that we would write, not yet in any file."""
    _check_columns(name, shape, format)
    layout = LAYOUTS[format].parts
    typed = zip(layout, dtypes or [part.dtypes[0] for part in layout], strict=True)
    parts = (Stored(part.name(name), dtype, part.shape(shape)) for part, dtype in typed)
    return StoredWeight(format, tuple(parts))


def as_interleaved(name: str, stack: StoredWeight) -> StoredWeight:
    """The tensors of `as_written` for a layer's experts, as gpt-oss names and shapes them."""
    codes, *scales = stack.parts
    if not scales:
        return stack._replace(parts=(codes._replace(shape=codes.transposed().shape),))
    parts = codes._replace(shape=(*scales[0].shape, 16)), scales[0]
    named = zip(parts, LAYOUTS[stack.format].parts, strict=True)
    return stack._replace(parts=tuple(t._replace(name=part.name(name, -1)) for t, part in named))


def locate(tensors: Mapping[str, Stored], weight: Weight) -> StoredWeight:
    """Finds a weight in either expert layout. Its tensors alone decide its format."""
    fused = weight.fused
    if fused and (codes := _codes(tensors, fused.name)) and not _codes(tensors, weight.name):
        if fused.transposed and not codes.name.endswith(BLOCKS):
            if codes.dtype not in FLOATS:
                raise InputError(f"{codes.name} is {codes.dtype}; supported formats: bf16, mxfp4")
            tensors = {fused.name: codes.transposed()}
        stack = _match(tensors, fused.name, fused.shape)
        return stack.at(fused.expert).rows(fused.first_row, weight.shape[0], fused.step)
    return _match(tensors, weight.name, weight.shape)


def _codes(tensors: Mapping[str, Stored], name: str) -> Stored | None:
    return tensors.get(name) or tensors.get(f"{name}_packed") or tensors.get(name + BLOCKS)


def _match(tensors: Mapping[str, Stored], name: str, shape: tuple[int, ...]) -> StoredWeight:
    codes = _codes(tensors, name)
    if codes is None:
        raise InputError(f"the checkpoint has no tensor {name}")
    faults = []
    for format, layout in LAYOUTS.items():
        if codes.dtype in layout.parts[0].dtypes:
            found, fault = _parts(tensors, name, shape, layout)
            if not fault:
                _check_columns(name, shape, format)
                return StoredWeight(format, tuple(found))
            faults.append((len(found), fault))
    if not faults:
        raise InputError(f"{codes.name} is {codes.dtype}; supported formats: {', '.join(LAYOUTS)}")
    raise InputError(max(faults, key=lambda fault: fault[0])[1])  # that of the closest layout


def _parts(
    tensors: Mapping[str, Stored], name: str, shape: tuple[int, ...], layout: Layout
) -> tuple[list[Stored], str | None]:
    """The layout's tensors up to the first that does not fit, and what is wrong with that one."""
    found: list[Stored] = []
    for part in layout.parts:
        names = [part.name(name, choice) for choice in range(len(part.names))]
        tensor = next(filter(None, map(tensors.get, names)), None)
        if tensor is None:
            if part is INPUT_SCALE:
                break
            return found, f"{name} is quantised, but {' or '.join(names)} is missing"
        if tensor.dtype not in part.dtypes:
            return found, f"{tensor.name} is {tensor.dtype}, not {' or '.join(part.dtypes)}"
        if part.block is None and tensor.shape == (1,):
            tensor = tensor._replace(shape=())
        if tensor.name.endswith(BLOCKS):
            tensor = tensor._replace(shape=(*tensor.shape[:-2], math.prod(tensor.shape[-2:])))
        if tensor.shape != part.shape(shape):
            return found, (
                f"{tensor.name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(part.shape(shape))}"
            )
        found.append(tensor)
    return found, None


def _check_columns(name: str, shape: tuple[int, ...], format: str) -> None:
    if shape[-1] % (block := LAYOUTS[format].columns):
        raise InputError(f"{name} has {shape[-1]} columns; {format} needs a multiple of {block}")
