"""Where every byte of a converted checkpoint comes from and goes to. Imports no torch."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bringup.errors import InputError
from bringup.runtime.architecture import QUANTIZABLE, Architecture, Weight
from bringup.runtime.checkpoint.files import audit, locate_all, read_config, read_tensors
from bringup.runtime.checkpoint.layouts import FP8_BLOCK, StoredWeight, as_written, locate
from bringup.runtime.checkpoint.shards import Stored, lay_out

SHARD_BYTES = 4 * 2**30


class Move(NamedTuple):
    name: str
    shape: tuple[int, ...]
    source: StoredWeight
    target: StoredWeight  # its file is relative to the output folder


@dataclass(frozen=True)
class Shard:
    """One output file. It depends on no other."""

    file: Path
    header: bytes
    tensors: list[Stored]
    moves: list[Move]


@dataclass(frozen=True)
class Plan:
    config: dict[str, Any]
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
    """`formats` is by weight kind. Whatever it does not name stays as stored."""
    audit(source, architecture)
    tensors = read_tensors(source, architecture)
    weights = list(locate_all(tensors, _quantizable(architecture, tensors)))
    carried = _carried(tensors, (stored for _, stored in weights))

    targets = [formats.get(weight.kind, stored.format) for weight, stored in weights]
    quantized = set(targets) != {"bf16"}
    outputs = {move.name: move.target for move in carried}
    for (weight, stored), format in zip(weights, targets, strict=True):
        name, shape = _destination(architecture, weight, format, quantized)
        name = _with_prefix_of(stored.parts[0].name, name)
        if name not in outputs:
            dtypes = stored.dtypes if format == stored.format else None
            outputs[name] = as_written(name, shape, format, dtypes)

    shards = _split([outputs[name] for name in sorted(outputs)], shard_bytes)
    placed = {architecture.own_name(t.name): t for shard in shards.values() for t in shard.tensors}
    moves = [Move(w.name, w.shape, stored, locate(placed, w)) for w, stored in weights]
    for move in carried:
        target = StoredWeight("bf16", (placed[architecture.own_name(move.name)],))
        moves.append(move._replace(target=target))
    for move in moves:
        shards[move.target.parts[0].file].moves.append(move)

    config = _config(source, architecture.layers)
    if quantized:
        config["quantization_config"] = _fp8_scheme(outputs.values())
    return Plan(config, list(shards.values()))


def _quantizable(architecture: Architecture, tensors: Mapping[str, Stored]) -> Iterator[Weight]:
    weights = list(architecture.weights())
    for at, mixer in architecture.draft_layers:
        # Fine-tunes often drop the MTP tensors and keep their setting.
        if any(name.startswith(f"{at}.") for name in tensors):
            weights += architecture.layer_weights(at, mixer)
    return (weight for weight in weights if weight.kind in QUANTIZABLE)


def _carried(tensors: Mapping[str, Stored], converted: Iterable[StoredWeight]) -> list[Move]:
    """Every other tensor is copied."""
    taken = {part.name for stored in converted for part in stored.parts}
    moves = []
    for tensor in tensors.values():
        if tensor.name not in taken:
            if tensor.dtype.startswith("F8"):
                raise InputError(f"cannot convert {tensor.name}: it is {tensor.dtype}")
            stored = StoredWeight("bf16", (tensor,))
            moves.append(Move(tensor.name, tensor.shape, stored, stored))
    return moves


def _destination(
    architecture: Architecture, weight: Weight, format: str, quantized: bool
) -> tuple[str, tuple[int, ...]]:
    """The name and shape of the tensor that a weight is written to, or into."""
    fused, names = weight.fused, architecture.moe.names
    if fused and quantized and names.fused_quantized:
        gate_up, down = names.fused_quantized
        name = fused.name.replace(names.fused_gate_up, gate_up).replace(names.fused_down, down)
        return name, fused.shape
    # As in Qwen's releases: experts are fused, unless they are quantised or in an MTP layer.
    if fused and format == "bf16" and not weight.name.startswith(architecture.unused):
        return fused.name, fused.shape
    return weight.name, weight.shape


def _with_prefix_of(stored: str, name: str) -> str:
    return stored[: stored.index(".layers.")] + name[name.index(".layers.") :]


def _split(outputs: list[StoredWeight], shard_bytes: int) -> dict[Path, Shard]:
    """A weight stays with its scales. One that is larger than a shard gets a shard to itself."""
    groups: list[list[Stored]] = []
    room = 0
    for output in outputs:
        if not groups or output.size > room:
            groups.append([])
            room = shard_bytes
        groups[-1] += output.parts
        room -= output.size
    files = [Path(f"model-{n + 1:05}-of-{len(groups):05}.safetensors") for n in range(len(groups))]
    return {
        file: Shard(file, *lay_out(file, group), moves=[])
        for file, group in zip(files, groups, strict=True)
    }


def _config(source: Path, layers: int) -> dict[str, Any]:
    """The source's, unquantised, and with only the first layers."""
    config = read_config(source)
    config.pop("quantization_config", None)
    text = config.get("text_config", config)
    text["num_hidden_layers"] = layers
    if text.get("layer_types"):
        text["layer_types"] = text["layer_types"][:layers]
    return config


def _fp8_scheme(outputs: Iterable[StoredWeight]) -> dict[str, Any]:
    # Full names, since engines match short ones by different rules. A tied head has no tensor.
    plain = (output.parts[0] for output in outputs if output.format == "bf16")
    modules = {tensor.name.rpartition(".")[0] for tensor in plain if len(tensor.shape) > 1}
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": list(FP8_BLOCK),
        "modules_to_not_convert": sorted(modules | {"lm_head"}),
    }
