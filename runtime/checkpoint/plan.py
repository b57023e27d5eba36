"""Where every byte of a converted checkpoint comes from and goes to. Imports no torch."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from bringup.errors import InputError
from bringup.runtime.architecture import QUANTIZABLE, Architecture, Mixer, Weight
from bringup.runtime.checkpoint.files import audit, locate_all, read_config, read_tensors
from bringup.runtime.checkpoint.layouts import (
    LAYOUTS,
    StoredWeight,
    as_interleaved,
    as_written,
    check_family,
    format_of,
    locate,
)
from bringup.runtime.checkpoint.schemes import MODELOPT_FILE, describe_outputs, method_for
from bringup.runtime.checkpoint.shards import Stored, lay_out

SHARD_BYTES = 4 * 2**30
# Engines run these as one matrix with their siblings, and keep one tensor scale for it.
FUSED_BY_ENGINES = re.compile(
    r"\.((gate|up|q|k|v|q_a)_proj|kv_a_proj_with_mqa|in_proj_(qkv|z))\.weight$"
)


class Move(NamedTuple):
    name: str
    shape: tuple[int, ...]
    source: StoredWeight
    target: StoredWeight  # its file is relative to the output folder
    input: str = ""  # weights with the same one share an input scale

    @property
    def layer(self) -> str:
        return re.sub(r"(?<=\d)\..*|\.weight$", "", self.name)


@dataclass(frozen=True)
class Shard:
    """One output file. It depends on no other."""

    file: Path
    header: bytes
    tensors: list[Stored]
    groups: list[list[Move]]  # the weights of a group share a tensor scale

    @property
    def moves(self) -> list[Move]:
        return [move for group in self.groups for move in group]

    @property
    def size(self) -> int:
        return len(self.header) + sum(tensor.size for tensor in self.tensors)


@dataclass(frozen=True)
class Plan:
    source: Path
    documents: dict[str, dict[str, Any]]  # the JSON files that describe the output, by name
    shards: list[Shard]

    @property
    def tensors(self) -> list[Stored]:
        return [tensor for shard in self.shards for tensor in shard.tensors]

    @property
    def source_bytes(self) -> int:
        return sum(move.source.size for shard in self.shards for move in shard.moves)

    @property
    def output_bytes(self) -> int:
        return sum(tensor.size for tensor in self.tensors)


def plan_conversion(
    source: Path,
    architecture: Architecture,
    formats: Mapping[str, str],
    shard_bytes: int = SHARD_BYTES,
) -> Plan:
    """`formats` is by weight kind. A kind that it does not name keeps its format."""
    stored_formats = audit(source, architecture)
    formats = {kind: formats.get(kind, stored_formats[kind]) for kind in QUANTIZABLE}
    check_family(architecture, formats)
    method = method_for(formats.values())
    tensors = read_tensors(source, architecture)
    drafts = _draft_layers(architecture, tensors)
    weights = list(locate_all(tensors, _matrices(architecture, drafts)))
    carried = _carried(tensors, (stored for _, stored in weights))

    outputs = {move.name: move.target for move in carried}
    for weight, stored in weights:
        format = format_of(weight, formats)
        # Qwen quantises MTP layers. NVIDIA does not, and SGLang counts on that.
        if method != "fp8" and weight.name.startswith(architecture.unused):
            format = "bf16"
        name, shape = _destination(architecture, weight, format, method)
        name = _with_prefix_of(stored.parts[0].name, name)
        if name not in outputs:
            copied = format == stored.format and not LAYOUTS[format].calibrated
            outputs[name] = as_written(name, shape, format, stored.dtypes if copied else None)
            if weight.fused and architecture.moe.names.interleaved:
                outputs[name] = as_interleaved(name, outputs[name])

    shards = _split(outputs, shard_bytes)
    placed = {architecture.own_name(t.name): t for shard in shards.values() for t in shard.tensors}
    groups: dict[str, list[Move]] = {}
    for weight, stored in weights:
        # Some engines use the largest input scale of a layer's experts, so we store just that.
        input = weight.fused.name if weight.fused else weight.name
        move = Move(weight.name, weight.shape, stored, locate(placed, weight), input)
        groups.setdefault(_group(weight.name), []).append(move)
    for move in carried:
        target = StoredWeight("bf16", (placed[architecture.own_name(move.name)],))
        groups[move.name] = [move._replace(target=target)]
    for group in groups.values():
        shards[group[0].target.parts[0].file].groups.append(group)

    config = _config(source, architecture.layers)
    scheme, modelopt = describe_outputs(outputs.values(), drafts)
    documents = {"config.json": config | ({"quantization_config": scheme} if scheme else {})}
    if modelopt:
        documents[MODELOPT_FILE] = modelopt
    return Plan(source, documents, list(shards.values()))


def _draft_layers(architecture: Architecture, tensors: Mapping[str, Stored]) -> dict[str, Mixer]:
    """Fine-tunes often drop the MTP tensors and keep their setting."""
    return {
        at: mixer
        for at, mixer in architecture.draft_layers
        if any(name.startswith(f"{at}.") for name in tensors)
    }


def _matrices(architecture: Architecture, drafts: Mapping[str, Mixer]) -> Iterator[Weight]:
    """The weights that the source or the output may hold quantised."""
    weights = list(architecture.weights())
    for at, mixer in drafts.items():
        weights += architecture.layer_weights(at, mixer)
    return (weight for weight in weights if weight.kind in (*QUANTIZABLE, "head"))


def _carried(tensors: Mapping[str, Stored], converted: Iterable[StoredWeight]) -> list[Move]:
    """Every other tensor is copied."""
    taken = {part.name for stored in converted for part in stored.parts}
    moves = []
    for tensor in tensors.values():
        if tensor.name not in taken:
            if tensor.dtype.startswith(("F8", "U8")):
                raise InputError(f"cannot convert {tensor.name}: it is {tensor.dtype}")
            stored = StoredWeight("bf16", (tensor,))
            moves.append(Move(tensor.name, tensor.shape, stored, stored))
    return moves


def _destination(
    architecture: Architecture, weight: Weight, format: str, method: str | None
) -> tuple[str, tuple[int, ...]]:
    """The name and shape of the tensor that a weight is written to, or into."""
    fused, names = weight.fused, architecture.moe.names
    if fused and names.interleaved:
        return fused.name, fused.shape
    if fused and method == "fp8" and names.fused_quantized:
        gate_up, down = names.fused_quantized
        name = fused.name.replace(names.fused_gate_up, gate_up).replace(names.fused_down, down)
        return name, fused.shape
    # As in Qwen3.5's releases: experts are fused, unless they are quantised or in an MTP layer.
    is_draft = weight.name.startswith(architecture.unused)
    if fused and format == "bf16" and names.fused_in_bf16 and not is_draft:
        return fused.name, fused.shape
    return weight.name, weight.shape


def _group(name: str) -> str:
    return FUSED_BY_ENGINES.sub("", name)


def _with_prefix_of(stored: str, name: str) -> str:
    if ".layers." not in name:
        return name
    return stored[: stored.index(".layers.")] + name[name.index(".layers.") :]


def _split(outputs: Mapping[str, StoredWeight], shard_bytes: int) -> dict[Path, Shard]:
    """A group of weights stays whole. One that is larger than a shard gets a shard to itself."""
    groups: list[list[Stored]] = []
    room = 0
    for _, names in groupby(sorted(outputs, key=_group), _group):
        parts = [part for name in names for part in outputs[name].parts]
        size = sum(part.size for part in parts)
        if not groups or size > room:
            groups.append([])
            room = shard_bytes
        groups[-1] += parts
        room -= size
    files = [Path(f"model-{n + 1:05}-of-{len(groups):05}.safetensors") for n in range(len(groups))]
    return {
        file: Shard(file, *lay_out(file, group), groups=[])
        for file, group in zip(files, groups, strict=True)
    }


def _config(source: Path, layers: int) -> dict[str, Any]:
    """The source's, unquantised, and with only the first layers."""
    config = read_config(source)
    config.pop("quantization_config", None)
    config.pop("auto_map", None)  # the code that it names is not carried over
    text = config.get("text_config", config)
    text.pop("quantization_config", None)
    text["num_hidden_layers"] = layers
    if text.get("layer_types"):
        text["layer_types"] = text["layer_types"][:layers]
    return config
